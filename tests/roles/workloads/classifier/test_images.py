import numpy as np
import pytest
from PIL import Image

from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import WorkloadSpec
from fedjury.roles.check import check
from fedjury.roles.data.images import Picture
from fedjury.roles.data.pixels import Decoder
from fedjury.roles.data.problems import DataError
from fedjury.roles.workloads.classifier.completion import complete
from fedjury.roles.workloads.classifier.reading import examples, named_examples
from fedjury.roles.workloads.classifier.settings import ClassifierSettings
from tests.roles.sites import config_for, save_image, save_table

GREY = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)


def decode(picture, shape, bits):
    decoder = Decoder(shape, bits)
    example = decoder(picture)
    decoder.check_depth()
    return example


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return {"exif": exif}


@pytest.mark.parametrize(
    ("name", "pixels", "options"),
    [
        ("a.PNG", GREY, {}),
        ("a.bmp", np.stack([GREY] * 3, -1), {}),
        ("a.png", np.stack([GREY] * 3 + [np.full_like(GREY, 255)], -1), {}),
        ("a.png", np.stack([np.zeros_like(GREY), 255 - GREY], -1), {}),
        ("a.png", GREY.astype(np.uint16) * 257, {}),
        ("a.tif", GREY.astype(np.uint16) * 257, {}),
        ("a.tif", GREY.astype(np.float32) / 255, {}),
        ("a.png", np.rot90(GREY), turned()),
    ],
)
def test_one_picture_decodes_alike_however_it_was_saved(tmp_path, name, pixels, options):
    picture = Picture(save_image(tmp_path / name, pixels, **options))
    assert np.array_equal(decode(picture, (1, 4, 6), 16).x, [GREY])
    assert np.array_equal(decode(picture, (3, 4, 6), 16).x, [GREY] * 3)


def test_twelve_bit_scans_use_the_whole_range_and_deeper_ones_are_refused(tmp_path):
    for name in "ab":
        scan = save_image(tmp_path / name / "1.png", np.uint16(np.rint(GREY / 255 * 4095)))
    settings = complete(ClassifierSettings(), tmp_path)
    assert np.array_equal(next(examples(settings, tmp_path)).x, [GREY])
    save_image(scan, GREY.astype(np.uint16) * 257)
    with pytest.raises(DataError, match="raise `bits`"):
        decode(Picture(scan), settings.shape, settings.bits)


def test_a_site_that_lacks_a_class_shifts_nothing(tmp_path):
    for name in ("first/cat/1.png", "first/dog/deep/1.jpg", "first/emu/1.png", "second/Emu/1.png"):
        save_image(tmp_path / name, np.resize(GREY, (20 + len(name), 30)))
    for stray in (".DS_Store", "cat/._1.png", "cat/Thumbs.db", "dog/notes.txt", "README.md"):
        (tmp_path / "first" / stray).write_text("stray")
    save_image(tmp_path / "first/__MACOSX/1.png", GREY)
    settings = complete(ClassifierSettings(), tmp_path / "first")
    assert settings.classes == ("cat", "dog", "emu")
    assert [example.y for example in examples(settings, tmp_path / "first")] == [0, 1, 2]
    assert [example.y for example in examples(settings, tmp_path / "second")] == [2]


def test_a_class_may_be_named_train(tmp_path):
    for name in ("train/train/1.png", "train/tram/1.png", "test/train/1.png"):
        save_image(tmp_path / name, GREY)
    for folder in (tmp_path, tmp_path / "train"):
        assert complete(ClassifierSettings(), folder).classes == ("train", "tram")


def test_a_sites_own_split_is_kept(tmp_path):
    for name in ("train/cat/1.png", "train/dog/1.png", "Val/dog/1.png"):
        save_image(tmp_path / name, GREY)
    found = named_examples(complete(ClassifierSettings(), tmp_path), tmp_path)
    assert sorted((e.y, e.test) for e in found) == [("cat", False), ("dog", False), ("dog", True)]


@pytest.mark.parametrize(
    "entries", [("scans/a.png", "scans\\b.JPG"), ("a.png", "B.jpg"), ("a", "b")]
)
def test_a_label_table_names_images_by_path_or_name(tmp_path, entries):
    files = [save_image(tmp_path / "scans" / name, GREY) for name in ("a.png", "b.JPG")]
    rows = zip(("who", "P1", "P2"), ("scan", *entries), ("finding", "ill", "well"), strict=True)
    save_table(tmp_path / "labels.csv", rows)
    settings = complete(ClassifierSettings(label="finding", patient="who"), tmp_path)
    assert [(e.where, e.y, e.group) for e in examples(settings, tmp_path)] == [
        (str(files[0]), 0, "p1"),
        (str(files[1]), 1, "p2"),
    ]


def test_check_lists_each_bad_file(tmp_path):
    folder = tmp_path / "scans"
    noise = np.random.default_rng(0).integers(0, 255, (40, 40), dtype=np.uint8)
    for name in ("cat/1.png", "dog/1.png", "dog/cut.png"):
        cut = save_image(folder / name, noise)
    cut.write_bytes(cut.read_bytes()[:300])
    (folder / "cat/empty.jpg").touch()
    (folder / "cat/scan.dcm").write_bytes(bytes(200))
    problems = check(config_for(tmp_path, folder), WorkloadSpec("classifier", "data", {})).problems
    assert [problem.split(": ")[0] for problem in problems] == [
        str(folder / name) for name in ("cat/empty.jpg", "cat/scan.dcm", "dog/cut.png")
    ]


def test_twelve_bit_scans_are_not_read_as_black_in_a_job_on_eight_bits(tmp_path):
    scan = Picture(save_image(tmp_path / "a.png", GREY.astype(np.uint16) * 16))
    for bits in (0, 16):
        with pytest.raises(DataError, match="all but black"):
            decode(scan, (1, 4, 6), bits)


def test_a_split_is_not_taken_for_two_classes(tmp_path):
    for name in ("seg_train/a/1.png", "seg_train/b/1.png", "Test set/a/1.png"):
        save_image(tmp_path / name, GREY)
    assert complete(ClassifierSettings(), tmp_path).classes == ("a", "b")
    with pytest.raises(FedjuryError, match="has no table to name them"):
        complete(ClassifierSettings(patient="who"), tmp_path)
    save_image(tmp_path / "seg_train/overview.png", GREY)
    with pytest.raises(DataError, match="in no class's folder"):
        complete(ClassifierSettings(), tmp_path)


def test_of_two_columns_that_could_name_the_images_neither_is_guessed(tmp_path):
    for number in (1, 2):
        save_image(tmp_path / f"images/{number}.png", GREY)
    save_table(tmp_path / "l.csv", [["who", "scan", "label"], [1, 2, "a"], [2, 1, "b"]])
    with pytest.raises(FedjuryError, match="both 'who' and 'scan'"):
        complete(ClassifierSettings(patient="who"), tmp_path)


def test_pixels_on_another_scale_are_refused(tmp_path):
    for name, x in (("bytes", GREY), ("unit", GREY / 255)):
        np.savez(tmp_path / f"{name}.npz", x=[x] * 6, y=[0, 1] * 3)
    for job, site in (("bytes", "unit"), ("unit", "bytes")):
        settings = complete(ClassifierSettings(), tmp_path / f"{job}.npz")
        with pytest.raises(DataError, match="submitter's units"):
            list(examples(settings, tmp_path / f"{site}.npz"))
