import nibabel
import numpy as np
import pydicom
import pytest
import torch
from pydicom.data import get_testdata_file

from fedjury.protocol.job import WorkloadSpec
from fedjury.roles.check import check
from fedjury.roles.data.problems import DataError
from fedjury.roles.deployment.predict import predict
from fedjury.roles.workloads.segmenter.pairs import Pairs
from fedjury.roles.workloads.segmenter.unet import UNet
from fedjury.roles.workloads.segmenter.workload import SegmenterSettings
from tests.roles.sites import JOB, Sites, config_for, save_image


def drawn(random, dimensions, least):
    """A noisy image of a bright box with a dark core, and its mask."""
    mask = np.zeros(random.integers(least, least + 6, dimensions), np.uint8)
    corner = random.integers(0, least - 7, dimensions)
    mask[tuple(slice(at, at + 7) for at in corner)] = 1
    mask[tuple(slice(at + 2, at + 5) for at in corner)] = 2
    return np.uint8(np.array([100, 200, 0])[mask] + random.integers(0, 40, mask.shape)), mask


def flat(folder, count=24):
    random = np.random.default_rng(0)
    for number in range(count):
        image, mask = drawn(random, 2, 16)
        save_image(folder / f"images/p{number // 2}/{number}.png", image)
        save_image(folder / f"masks/p{number // 2}/{number}_mask.png", mask * 100)
    return folder


def test_regions_of_flat_images_are_learned_and_written_as_runs(tmp_path):
    job = {"regions": {"core": 200, "box": 100}, "patch": 16, "min_test_examples": 1, "epochs": 8}
    sites = Sites(tmp_path, [flat(tmp_path / "data")], job, name="segmenter")
    sites.run(2)
    assert sites.quality() > 0.9
    data = sites.workers[0].workspace.load(sites.spec, JOB).data
    assert data.count_patients(np.arange(24)) == 12

    image, mask = drawn(np.random.default_rng(1), 2, 16)
    new = save_image(tmp_path / "new.png", image)
    (row,) = predict(sites.configs[0], JOB, sites.spec, sites.model, [new])
    found = np.zeros(list(map(int, row["shape"].split())), bool)
    for start, stop in np.array(row["runs(box)"].split(), int).reshape(-1, 2):
        found.flat[start:stop] = True
    assert (found != (mask == 1)).sum() <= 4 and row["size(box)"] == found.sum()


def test_volumes_are_learned_though_their_masks_are_stored_mirrored(tmp_path):
    random = np.random.default_rng(0)
    for name in ("imagesTr", "labelsTr"):
        (tmp_path / "data" / name).mkdir(parents=True)
    for number in range(12):
        image, mask = drawn(random, 3, 10)
        nibabel.Nifti1Image(image, np.eye(4)).to_filename(
            tmp_path / f"data/imagesTr/{number}_0000.nii.gz"
        )
        nibabel.Nifti1Image(mask[::-1], np.diag([-1, 1, 1, 1])).to_filename(
            tmp_path / f"data/labelsTr/{number}.nii.gz"
        )
    job = {"width": 4, "min_test_examples": 1, "test_fraction": 0.3, "epochs": 20, "batch_size": 1}
    sites = Sites(tmp_path, [tmp_path / "data"], job, name="segmenter")
    sites.run()
    assert sites.spec.settings["dimensions"] == 3 and sites.quality() > 0.9


def read(folder, image="a.png", mask="a.png", pixels=None, **settings):
    save_image(folder / "images" / image, np.eye(4, dtype=np.uint8))
    save_image(folder / "masks" / mask, np.uint8(np.eye(4) if pixels is None else pixels))
    return Pairs(folder, SegmenterSettings(**settings))[0].y.tolist()


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("slice_0000.png", "slice_0000_mask.png"),
        ("case_0000.png", "case.png"),
        ("ISIC_1.jpg", "ISIC_1_segmentation.png"),
        ("left_label.png", "left_label.png"),
        ("1.2.840.png", "1.2.840-GT.tif"),
    ],
)
def test_a_mask_is_found_by_the_usual_names(tmp_path, image, mask):
    assert read(tmp_path, image, mask) == np.eye(4).tolist()


@pytest.mark.parametrize(
    ("inside", "outside"),
    [
        ((255, 255, 255, 255), (255, 255, 255, 0)),
        ((0, 0, 0, 255), (0, 0, 0, 0)),
        ((255, 0, 0, 255), (0, 0, 0, 255)),
        ((255, 0, 0), (0, 0, 0)),
    ],
)
def test_a_drawn_mask_is_what_was_drawn(tmp_path, inside, outside):
    pixels = np.where(np.eye(4)[..., None], inside, outside)
    assert read(tmp_path, pixels=pixels) == np.eye(4).tolist()


def test_colours_are_never_taken_for_one_region_or_for_the_background(tmp_path):
    pixels = np.zeros((4, 4, 3))
    pixels[0, 0, 0] = pixels[1, 1, 1] = 128
    with pytest.raises(DataError, match="colours"):
        read(tmp_path, pixels=pixels, regions={"liver": 128})
    with pytest.raises(DataError, match="no background"):
        read(tmp_path, pixels=np.where(np.eye(4)[..., None], (255, 0, 0), 255))
    with pytest.raises(ValueError, match="same value"):
        SegmenterSettings(regions={"liver": 1, "tumour": 1})


def test_the_slices_of_one_dicom_patient_stay_together(tmp_path):
    scan = pydicom.dcmread(get_testdata_file("CT_small.dcm", download=False))
    (tmp_path / "images").mkdir()
    for number, patient in enumerate("aab"):
        scan.PatientID = patient
        scan.save_as(tmp_path / f"images/{number}.dcm")
        save_image(tmp_path / f"masks/{number}.png", np.eye(128, dtype=np.uint8))
    assert [example.group for example in Pairs(tmp_path, SegmenterSettings())] == [*"aab"]


def test_tiles_give_the_whole_images_outputs():
    torch.manual_seed(0)
    net, x = UNet(2, 4, 2), torch.randn(1, 1, 70, 101)
    with torch.no_grad():
        assert torch.allclose(net.tiled(x, 32), net(x), atol=1e-4)


@pytest.mark.parametrize(
    ("file", "pixels", "message"),
    [
        ("images/alone.png", np.zeros((9, 9)), "one image with one mask"),
        ("masks/p0/1_mask.png", np.zeros((9, 9)), "and its mask [9, 9]"),
        ("masks/p0/1_mask.png", np.full((9, 9), 7), "it holds 7; add that to `regions`"),
    ],
)
def test_a_mask_that_does_not_fit_is_named(tmp_path, file, pixels, message):
    save_image(flat(tmp_path / "data", 4) / file, np.uint8(pixels))
    spec = WorkloadSpec("segmenter", "data", {"regions": {"box": 100, "core": 200}})
    assert message in check(config_for(tmp_path, tmp_path / "data"), spec).problems[0]
