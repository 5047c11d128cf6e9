"""Preparing keeps rows and decoded files for its second pass, against reading them again."""

import collections
import gc
import io
import weakref

import numpy as np
import pytest
from PIL import Image

from data_pipelines.modalities import audio, images, video
from data_pipelines.modalities.images import ImageModality, ImageRule
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.settings import DataSettings
from data_pipelines.sources import table_rows
from data_pipelines.store import scanner, set_aside
from data_pipelines.store.prepare import prepare
from tests import media
from tests.data_pipelines import samples
from tests.data_pipelines.samples import noise
from tests.data_pipelines.sources.test_mmimdb import FILMS, SPLITS, write_arrow_files

RULE = ImageRule("square", 8, 4)
ROWS = 12
MODALITIES = ImageModality("photo", RULE), audio.Audio("sound"), video.Video("sight", RULE, 2)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Writes a table without splits. One row repeats a photo, and one has a photo of 16 bits."""
    folder = tmp_path_factory.mktemp("media")
    for number in range(ROWS):
        is_deep = number == 3
        photo = (
            Image.fromarray(noise(3)[..., 0].astype(np.uint16) * 4) if is_deep else noise(number)
        )
        samples.write(folder / f"{number}.png", samples.encoded(photo))
        sound = media.sound(noise(number, 20, 20).ravel() / 255)
        pictures = media.pictures([noise(number, 16, 16)] * 3, "ffv1")
        samples.write(folder / f"{number}.mkv", media.write("matroska", sound, pictures))
    rows = [
        {"photo": f"{max(number, 1)}.png", "clip": f"{number}.mkv", "label": "ab"[number % 2]}
        for number in range(ROWS)
    ]
    return samples.write_csv(folder / "all.csv", rows)


def prepared_in(cache, table):
    inputs = "photo=image:photo,sound=audio:clip,sight=video:clip"
    settings = DataSettings(path=str(table), cache_dir=str(cache), inputs=inputs, workers=1)
    return prepare(settings, Preprocessor(MODALITIES))


@pytest.fixture
def calls(monkeypatch):
    """Counts how often rows are read, and how often each kind of file is decoded."""
    counts = collections.Counter()

    def count(kind, owner, name):
        function = getattr(owner, name)

        def counted(*arguments, **options):
            counts[kind] += 1
            return function(*arguments, **options)

        monkeypatch.setattr(owner, name, counted)

    count("row", table_rows.RowTable, "_read_row")
    count("image", images, "_load")
    count("sound", audio, "decode")
    count("video", video, "decode")
    return counts


@pytest.mark.parametrize("room", [0, 5000])
def test_rows_and_files_are_read_once_with_the_result_of_reading_them_again(
    table, tmp_path, monkeypatch, calls, room
):
    once = prepared_in(tmp_path / "once", table)
    assert calls == dict.fromkeys(["row", "image", "sound", "video"], ROWS)

    calls.clear()
    monkeypatch.setattr(scanner, "_MAX_KEPT_BYTES", room)
    monkeypatch.setattr(set_aside, "MAX_BYTES", room)
    again = prepared_in(tmp_path / "again", table)
    assert min(calls.values()) > ROWS
    assert (once.folder.name, once.fingerprint) == (again.folder.name, again.fingerprint)
    assert samples.contents(once) == samples.contents(again)


def test_the_plots_of_a_film_share_one_decoding_of_its_poster(tmp_path, calls, prepared):
    write_arrow_files(tmp_path)
    dataset = prepared(tmp_path, name="mmimdb")
    assert len(dataset.splits["train"].index) > len(SPLITS["train"])
    assert calls["image"] == len(FILMS)


def test_what_was_kept_is_freed_as_soon_as_the_data_is_prepared(table, tmp_path, monkeypatch):
    references = []

    def made():
        store = set_aside.SetAside()
        references.append(weakref.ref(store))
        return store

    monkeypatch.setattr(scanner, "SetAside", made)
    gc.disable()
    try:
        prepared_in(tmp_path, table)
        assert [reference() for reference in references] == [None]
    finally:
        gc.enable()


def test_a_full_disk_only_means_that_nothing_more_is_set_aside(monkeypatch):
    class SmallDisk(io.BytesIO):
        def write(self, content):
            if self.tell() >= 500:
                raise OSError("No space left on device")
            return super().write(content[: 500 - self.tell()])

    monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: SmallDisk())
    store = set_aside.SetAside()
    arrays = [noise(0), noise(1), np.arange(17, dtype=np.float32), noise(2)]
    first, cut_short, third, refused = map(store.add, arrays)
    assert cut_short is refused is None
    np.testing.assert_array_equal(store.read(first), arrays[0], strict=True)
    np.testing.assert_array_equal(store.read(third), arrays[2], strict=True)
