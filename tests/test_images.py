"""Folders and archives of images."""

import numpy as np
import pytest
from PIL import Image

from caltech_sample import md5_of, write_archive, write_folder
from dsrepro import BadInput
from dsrepro.images import caltech256, pack
from dsrepro.system.errors import DownloadFailed


def arrays(packed):
    return np.load(packed / "pixels.npy"), np.load(packed / "labels.npy")


def test_the_caltech_path_reads_its_layout_as_a_folder_would(tmp_path):
    archive = write_archive(tmp_path)
    pixels, labels = arrays(caltech256(16, archive.as_uri(), md5_of(archive)))
    assert pixels.shape == (48, 3, 16, 16)
    assert labels.tolist() == [0] * 16 + [1] * 16 + [2] * 16
    assert (pixels[0, 0] == pixels[0, 2]).all(), "the grey image has three equal channels"
    assert pixels[17].mean(axis=(1, 2)).argmax() == 1, "the second class is green"
    np.testing.assert_array_equal(pixels, arrays(pack(tmp_path / "256_ObjectCategories", 16))[0])


def test_a_download_with_the_wrong_checksum_is_refused_and_not_kept(tmp_path):
    archive = write_archive(tmp_path).rename(tmp_path / "wrong.tar")
    for _ in range(2):
        with pytest.raises(DownloadFailed, match=f"has MD5 {md5_of(archive)}"):
            caltech256(16, archive.as_uri(), "0" * 32)
    with pytest.raises(DownloadFailed, match="You can put a copy at"):
        caltech256(16, (tmp_path / "absent.tar").as_uri())


def test_an_edited_image_is_packed_again(tmp_path):
    folder = write_folder(tmp_path)
    before = pack(folder, 16)
    Image.fromarray(np.full((20, 20), 128 * 257, np.uint16)).save(folder / "001.ak47/001_0000.jpg", "PNG")
    assert pack(folder, 16) != before
    assert (arrays(pack(folder, 16))[0][0] == 128).all()


def test_bad_folders_are_refused_by_their_cause(tmp_path):
    folder = write_folder(tmp_path)
    with pytest.raises(BadInput, match="no folder or archive"):
        pack(tmp_path / "absent", 16)
    with pytest.raises(BadInput, match="one subfolder for each class"):
        pack(folder / "001.ak47", 16)
    (folder / "002.flag/002_0003.jpg").write_text("<html>")
    with pytest.raises(BadInput, match=r"002_0003\.jpg is damaged"):
        pack(folder, 16)
