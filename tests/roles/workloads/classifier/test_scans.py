"""Pixels keep their meaning, whatever their file."""

from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
from PIL import Image

from fedjury.protocol.codec import encode
from fedjury.protocol.errors import FedjuryError
from fedjury.roles.data.images import Picture
from fedjury.roles.data.pixels import Decoder
from fedjury.roles.data.problems import DataError
from fedjury.roles.workloads.classifier.completion import complete, sound
from fedjury.roles.workloads.classifier.reading import examples
from fedjury.roles.workloads.classifier.settings import ClassifierSettings
from tests.roles.sites import save_image
from tests.roles.workloads.classifier.test_images import GREY, decode

VOLUME = np.random.default_rng(0).integers(-1000, 1500, (4, 6, 8)).astype(np.int16)


def read(path, **given):
    settings = complete(ClassifierSettings(**given), path)
    return settings, list(sound(examples(settings, path), path))


def save_tiff(path, pixels, tags):
    """Pillow would invert or widen the pixels, so the tags are changed in the file."""
    content = save_image(path, pixels).read_bytes()
    for tag, value in tags.items():
        at = content.index(tag.to_bytes(2, "little") + b"\x03\0\x01\0\0\0") + 8
        content = content[:at] + value.to_bytes(2, "little") + content[at + 2 :]
    path.write_bytes(content)
    return path


def save_dicom(path, pixels, shown="MONOCHROME2", **tags):
    data = pydicom.Dataset()
    data.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    data.set_pixel_data(pixels, shown, 8 * pixels.itemsize)
    data.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    data.save_as(path, enforce_file_format=True)
    return path


def save_series(folder, volume, patient="P1", axes=(1, 0, 0, 0, 1, 0)):
    """Named and numbered against the slices' order, and stored with an offset."""
    series = pydicom.uid.generate_uid(entropy_srcs=[str(folder)])
    for number, place in enumerate((2, 0, 3, 1)):
        save_dicom(
            folder / f"IM{number}",
            np.uint16((volume[place] + 1024) * 2),
            Modality="CT",
            PatientID=patient,
            SeriesInstanceUID=series,
            InstanceNumber=number,
            RescaleSlope=0.5,
            RescaleIntercept=-1024,
            PixelSpacing=[1, 2],
            ImageOrientationPatient=list(axes),
            ImagePositionPatient=[0, 0, 5 * place - 7],
        )


@pytest.mark.parametrize(
    "negative",
    [255 - GREY, 65535 - GREY.astype(np.uint16) * 257, 1 - GREY.astype(np.float32) / 255],
    ids=lambda pixels: pixels.dtype.name,
)
def test_a_tiff_with_white_as_zero_is_like_its_twin(tmp_path, negative):
    picture = Picture(save_tiff(tmp_path / "a.tif", negative, {262: 0}))
    assert np.array_equal(decode(picture, (1, 4, 6), 16).x, [GREY])


def test_signed_ct_with_a_dark_slice_is_read_on_one_scale(tmp_path):
    slices = {"a/1.tif": VOLUME[0], "b/1.tif": VOLUME[1], "b/air.tif": 0 * VOLUME[0] - 1000}
    for name, pixels in slices.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(pixels.view(np.uint16)).save(tmp_path / name, tiffinfo={339: 2})
    _, found = read(tmp_path)
    assert np.allclose([e.x[0] * 4095 / 255 - 1024 for e in found], [*slices.values()], atol=0.01)


def test_one_dark_slice_does_not_stop_the_site(tmp_path):
    for name, factor in (("a/1.png", 257), ("b/1.png", 257), ("b/dark.png", 2)):
        save_image(tmp_path / name, GREY.astype(np.uint16) * factor)
    assert [example.x.max() for example in read(tmp_path)[1]] == [230, 230, 2]


@pytest.mark.parametrize(
    ("image", "other"),
    [
        ("images/{}.png", "masks/{}.png"),
        ("{}.png", "{}_mask.png"),
        ("{}.jpg", "Ground Truth/{}_seg_1.png"),
        ("p{}/scan.png", "p{}/mask.png"),
        ("images/img_{}.png", "masks/lung_1{}.png"),
        ("imagesTr/c{}_0000.png", "labelsTr/c{}.png"),
        ("volume-1{}.png", "segmentation-1{}.png"),
    ],
)
def test_masks_are_no_examples(tmp_path, image, other):
    for name in ("ill", "mask"):
        for number in range(4):
            for pattern in (image, other):
                save_image(tmp_path / name / pattern.format(number), GREY + number)
    found = read(tmp_path)[1]
    expected = [tmp_path / name / image.format(n) for name in ("ill", "mask") for n in range(4)]
    assert [Path(example.where) for example in found] == expected


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("a/scan.png", "a/mask_of_another.png", "b/1.png"), "like a mask of no image"),
        (("images/a/1.png", "masks/a/2.png"), "not of classes"),
    ],
)
def test_what_may_be_a_mask_is_named(tmp_path, names, message):
    for name in names:
        save_image(tmp_path / name, GREY)
    with pytest.raises(DataError, match=message):
        read(tmp_path)


@pytest.mark.parametrize(
    ("pixels", "tags"),
    [
        ((65535 - GREY.astype("u2") * 257).astype(">u2"), {262: 0}),
        (np.rint((255 - GREY) / 255 * 4095).astype("u2"), {262: 0}),
        (GREY ^ 128, {339: 2}),
    ],
    ids=["big-endian", "twelve bits", "signed"],
)
def test_rarer_tiffs_are_like_their_twins(tmp_path, pixels, tags):
    for name in "ab":
        path = save_image(tmp_path / name / "1.tif", pixels, tiffinfo={339: 1})
        order = "big" if path.read_bytes()[:2] == b"MM" else "little"
        for tag, value in tags.items():
            head = b"".join(n.to_bytes(size, order) for n, size in ((tag, 2), (3, 2), (1, 4)))
            old, new = (head + n.to_bytes(2, order) for n in (1, value))
            path.write_bytes(path.read_bytes().replace(old, new))
    assert np.array_equal(read(tmp_path)[1][0].x, [GREY])


@pytest.mark.parametrize(("job", "site"), [("ct", "png"), ("png", "ct"), ("ct", "offset")])
def test_a_site_whose_images_are_on_another_scale_is_told(tmp_path, job, site):
    for name in ("a/1", "a/2", "a/3", "b/1", "b/2"):
        save_dicom(tmp_path / f"ct/{name}.dcm", VOLUME[0], Modality="CT")
        save_image(tmp_path / f"png/{name}.png", GREY)
        save_image(tmp_path / f"offset/{name}.png", np.uint16(VOLUME[0] + 32768.0))
    with pytest.raises(DataError, match=r"different scales|only from 255 to 255"):
        list(examples(read(tmp_path / job)[0], tmp_path / site))


def test_folders_that_mirror_each_other_under_other_names_are_named(tmp_path):
    for name in ("ill/raw", "ill/lungs", "well/raw", "well/lungs"):
        save_image(tmp_path / name / "1.png", GREY)
    with pytest.raises(DataError, match="'lungs' and 'raw' hold files of the same names"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("pixels", "shown", "tags"),
    [
        (GREY, "MONOCHROME2", {}),
        (255 - GREY, "MONOCHROME1", {}),
        (np.uint16(GREY) + 900, "MONOCHROME2", {"WindowCenter": 1028, "WindowWidth": 256}),
        (np.uint16(255 - GREY), "MONOCHROME1", {"WindowCenter": [128, 9], "WindowWidth": [256, 9]}),
        (GREY // 2, "MONOCHROME2", {"RescaleSlope": 2, "WindowCenter": 128, "WindowWidth": 256}),
        (np.stack([GREY] * 3, -1), "RGB", {}),
    ],
)
def test_a_dicom_image_is_read_as_a_viewer_shows_it(tmp_path, pixels, shown, tags):
    picture = Picture(save_dicom(tmp_path / "a.dcm", pixels, shown, **tags))
    assert np.array_equal(decode(picture, (1, 4, 6), 0).x, [GREY])


def test_a_series_and_nifti_in_any_orientation_give_one_volume(tmp_path):
    save_series(tmp_path / "a/plain", VOLUME)
    save_series(tmp_path / "a/prone", VOLUME[:, ::-1, ::-1], axes=(-1, 0, 0, 0, -1, 0))
    (tmp_path / "b").mkdir()
    image = nibabel.Nifti1Image(VOLUME.T, np.diag([-2, -1, 5, 1]))
    image.to_filename(tmp_path / "b/lps.nii")
    image.as_reoriented([[2, -1], [0, 1], [1, -1]]).to_filename(tmp_path / "b/turned.nii.gz")
    settings, found = read(tmp_path, slices=4, window=(-1000, 1550))
    assert (settings.shape, len(found)) == ((4, 6, 8), 4)
    assert np.allclose([example.x for example in found], (VOLUME + 1000) / 10, atol=1e-3)

    # Rows lie 1 mm apart and columns 2 mm, so 4 mm by 4 mm are the middle 4 rows of 2 columns.
    _, found = read(tmp_path, slices=4, window=(-1000, 1550), spacing=2, image_size=2)
    expected = (VOLUME[:, 1:5, 3:5].mean() + 1000) / 10
    assert [example.x.mean() for example in found] == pytest.approx([expected] * 4, rel=0.03)


def test_dicoms_patient_id_keeps_a_patient_together_and_stays_out_of_the_job(tmp_path):
    for name, patient in (("a/1", "Doe-17"), ("a/2", "Doe-17"), ("b/1", "Roe-3")):
        save_series(tmp_path / name, VOLUME, patient)
    settings, found = read(tmp_path)
    assert [example.group for example in found] == ["doe-17", "doe-17", "roe-3"]
    assert settings.shape == (16, 6, 8)
    assert b"oe-" not in encode(settings)
    assert len(read(tmp_path, slices=1)[1]) == 12


def test_one_patient_id_for_all_is_named(tmp_path):
    for n in range(20):
        save_dicom(tmp_path / f"{n % 2}/{n}.dcm", GREY + n, PatientID="Anonymous")
    with pytest.raises(DataError, match="one patient id"):
        read(tmp_path)
    assert len(read(tmp_path, patient=False)[1]) == 20


def test_a_lacking_slice_shifts_no_other_and_a_doubled_one_is_named(tmp_path):
    for name in "ab":
        save_series(tmp_path / name, VOLUME)
    (tmp_path / "b/IM0").unlink()
    whole, lacking = (example.x for example in read(tmp_path, slices=4)[1])
    assert np.array_equal(whole[[0, 1, 3]], lacking[[0, 1, 3]])
    (tmp_path / "a/copy").write_bytes((tmp_path / "a/IM0").read_bytes())
    with pytest.raises(DataError, match="each at a place of its own"):
        read(tmp_path)


def test_pydicoms_samples_are_read_or_refused_by_name():
    folder, outcomes = Path(pydicom.__file__).parent / "data/test_files", {}
    for path in folder.glob("*.dcm"):
        try:
            outcomes[path.name] = Decoder((3, 16, 16))(Picture(path)).x
        except FedjuryError as error:
            assert str(error).startswith(str(path))
    assert len(outcomes) > 40
    ordinary = ("CT_small.dcm", "examples_palette.dcm", "SC_rgb_rle.dcm", "examples_overlay.dcm")
    assert all(np.ptp(outcomes[name]) > 50 for name in ordinary)
    for name in ("bigendian", "implicit", "RLE", "padded", "jp2klossless"):
        assert np.array_equal(outcomes[f"MR_small_{name}.dcm"], outcomes["MR_small.dcm"])
