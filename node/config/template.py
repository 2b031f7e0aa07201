"""node.toml as it is first written, with a comment on each setting."""

import msgspec
import tomli_w

from fedjury.node.config.settings import Config

_HEADING = """\
# This site's settings. Restart `fedjury run` after a change.
# Relative paths start from this folder.
"""

_SETTINGS = {
    "format": "",
    "listen": 'Where to accept peers: "host:port", or ":port" for every interface.\n'
    "With this and `advertise` both empty, the site only dials out.",
    "advertise": "Where peers reach that port. The daemon tells the members when this changes.",
    "proxy": 'An HTTP CONNECT proxy for calls to peers, as "http://user:password@host:3128".',
    "dashboard": 'Where to serve the dashboard: "auto" (a free loopback port), "off", "host:port".',
    "confirmations": "How many blocks must follow one of an external ledger before it counts.",
    "threads": "Threads for training and testing; 0 leaves that to torch.",
    "device": 'Where to train: "auto", "cpu", "cuda", "cuda:1", "mps".',
    "launcher": 'A command that runs the worker elsewhere, such as ["srun", "--gpus=1"].',
    "processes": "How many processes train together under torchrun, such as one for each GPU.",
    "tensorboard": "A folder for each job's curves, or empty for none.",
    "mlflow": "The address of an MLflow server for the same curves, or empty for none.",
    "spare_updates_mib": "Room for peers' updates that this site need not keep; the newest stay.",
    "job_models_mib": "Room for each job's past models and updates, which an audit needs.\n"
    "Beyond it the oldest rounds' files are removed. 0 sets no limit.",
    "rules": "Python files or modules that register rules of your own.",
    "data": "What each data alias stands for at this site. A job names an alias, never a path:\n"
    'main = "/srv/data/patients.csv"',
    "workloads": 'Workloads beside the built-in ones:\nlesions = "lesions.py:Lesions"',
    "consent": "Jobs that need no `fedjury approve`: all from these submitters, those with these\n"
    "ids, and, if you say so, any that only retrains a job that this site has approved.",
    "policy": "What this site enforces, whatever a job or [consent] says.\n"
    'privacy: the modes that it accepts. "summed" and "open" give patients no guarantee.\n'
    "epsilon: the budget of all its private jobs together.\n"
    "min_patients: the fewest behind an exact figure, in a job that is not private.\n"
    "disjoint: data aliases with no patient in common, each of which gets the whole budget.\n"
    "patient_column: the column that identifies a patient, which every job must then name.",
}


def node_toml(config: Config) -> str:
    values = msgspec.structs.asdict(config)
    values |= {table: msgspec.structs.asdict(values[table]) for table in ("consent", "policy")}
    paragraphs = [_HEADING]
    for name, value in values.items():
        comment = "".join(f"# {line}\n" for line in _SETTINGS[name].splitlines())
        if isinstance(value, dict):
            paragraphs.append(f"[{name}]\n{comment}{tomli_w.dumps(value)}")
        else:
            paragraphs.append(comment + tomli_w.dumps({name: value}))
    return "\n".join(paragraphs)
