"""Attacks by name: the built-in ones, and a researcher's own as "file.py:Class"."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple, get_type_hints

import msgspec

from fedjury.protocol.errors import FedjuryError
from fedjury.roles.adversary import Adversary, Coalition
from fedjury.roles.attacks import updates
from fedjury.roles.attacks.reports import ATTACKS, Attack
from fedjury.roles.attacks.saboteur import Saboteur
from fedjury.roles.attacks.sites import LabelFlipper, LyingTester
from fedjury.roles.plugins import load_class

AttackRole = Literal["tester", "trainer"]

TRAINER_ATTACKS: dict[str, type[Adversary]] = {
    "label-flip": LabelFlipper,
    "sign-flip": updates.SignFlipper,
    "scale": updates.Scaler,
    "update-noise": updates.NoisyTrainer,
    "unchanged": updates.FreeRider,
    "inflated-size": updates.SizeInflater,
    "saboteur": Saboteur,
}
HOOKS: dict[AttackRole, tuple[str, ...]] = {
    "tester": ("test_subset", "report"),
    "trainer": ("training_labels", "update", "claimed_size"),
}


class ResolvedAttack(NamedTuple):
    sides: tuple[AttackRole, ...]
    """The roles that a site needs for it, and in which it is dishonest."""
    build: Callable[[Coalition], Adversary]


def find(name: str, params: Mapping[str, Any]) -> ResolvedAttack:
    """Raises FedjuryError."""
    if name in ATTACKS:
        return _lying(_with_params(name, params))
    if name not in TRAINER_ATTACKS and ":" not in name:
        raise FedjuryError(
            f'there is no attack {name!r}; give your own as "file.py:Class", or choose from: '
            + ", ".join((*ATTACKS, *TRAINER_ATTACKS))
        )
    kind: type = TRAINER_ATTACKS.get(name) or load_class(name, object)
    if issubclass(kind, Attack):
        return _lying(kind(**_arguments(name, kind, params)))
    if not issubclass(kind, Adversary):
        raise FedjuryError(f"{name} is no attack; derive it from Attack or from Adversary")
    sides = tuple(
        side
        for side, hooks in HOOKS.items()
        if any(getattr(kind, hook) is not getattr(Adversary, hook) for hook in hooks)
    )
    return ResolvedAttack(sides, partial(kind, **_arguments(name, kind, params)))


def _lying(attack: Attack) -> ResolvedAttack:
    if not 0 < attack.effort <= 1:
        raise FedjuryError("the share of its examples that a liar tests must be in (0, 1]; mend it")
    return ResolvedAttack(("tester",), partial(LyingTester, attack=attack))


def _with_params(name: str, params: Mapping[str, Any]) -> Attack:
    usual = ATTACKS[name]
    arguments = _arguments(name, type(usual), params)
    return dataclasses.replace(usual, **arguments) if dataclasses.is_dataclass(usual) else usual


def _arguments(name: str, kind: type, params: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters, checked against the constructor's names and annotations."""
    taken = {k: v for k, v in inspect.signature(kind).parameters.items() if k != "coalition"}
    if unknown := [key for key in params if key not in taken]:
        remedy = f"choose from: {', '.join(taken)}" if taken else "it takes none"
        raise FedjuryError(f"the attack {name!r} has no parameter {unknown[0]!r}; {remedy}")
    for key, parameter in taken.items():
        if parameter.default is parameter.empty and key not in params:
            raise FedjuryError(f"the attack {name!r} needs the parameter {key!r}; give it")
    hints = get_type_hints(inspect.getattr_static(kind, "__init__")) if params else {}
    return {key: _argument(name, key, value, hints.get(key, Any)) for key, value in params.items()}


def _argument(name: str, key: str, value: object, hint: Any) -> object:
    try:
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError("it is not a finite number")
        if hint is not Attack:
            return msgspec.convert(value, hint)
        if not isinstance(value, str) or value not in ATTACKS:
            raise ValueError('it must name a built-in tester\'s attack, such as "noise"')
    except (ValueError, msgspec.ValidationError) as error:
        raise FedjuryError(f"mend the parameter {key!r} of the attack {name!r}: {error}") from None
    return ATTACKS[value]
