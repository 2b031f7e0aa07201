"""Write three sites' class folders of handwritten digits (Alpaydin and Kaynak, UCI)."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits


def make_data(folder: Path) -> list[Path]:
    sites, digits = [folder / f"site-{number}" for number in range(3)], load_digits()
    for number, (pixels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        site = number % 3
        path = sites[site] / str(digit) / f"{number}.{('png', 'JPG', 'tif')[site]}"
        path.parent.mkdir(parents=True, exist_ok=True)
        # Each site's scanner has a size and a format of its own.
        Image.fromarray(np.uint8(pixels * 15)).resize((24 + 8 * site,) * 2).save(path)
    return sites


if __name__ == "__main__":
    print(*make_data(Path(sys.argv[1])), sep="\n")
