import numpy as np
import pytest

from data_pipelines.dataset import Row
from data_pipelines.modalities.audio import Audio
from data_pipelines.modalities.images import ImageRule
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.modalities.video import Video
from tests.media import chord, numbered, pictures, sound, write

SIGHT, SOUND = Video("sight", ImageRule("square", 16, 8), 3), Audio("sound")


def encoded(clip):
    return Preprocessor((SIGHT, SOUND)).encode(Row("", {"sight": clip, "sound": clip}))


def test_a_clip_without_sound_lacks_a_modality_and_a_damaged_one_is_a_bad_row():
    mute = write("mp4", pictures(numbered(6)))
    assert (list(encoded(mute).example), encoded(mute).problem) == (["sight"], "")
    assert encoded(mute[:200]).example is None
    assert encoded(mute[:200]).problem.startswith("the video is damaged")
    assert "must be a file's path or bytes, not ndarray" in encoded(np.zeros(9)).problem


def test_clips_are_collated_with_what_is_real_marked():
    clips = [
        write("matroska", pictures(numbered(count), qp="1"), sound(chord(seconds, 16_000)))
        for count, seconds in [(6, 0.05), (2, 0.02)]
    ]
    examples = [encoded(clip).example for clip in clips] + [{}]
    sight = SIGHT.collate([x.get("sight") for x in examples], 0)
    assert sight["mask"].tolist() == [[True] * 3, [True, True, False], [False] * 3]
    assert sight["patches"].shape == (3, 3, 4, 8 * 8 * 3)
    levels = np.rint(sight["patches"].mean((2, 3)) / 4)
    assert levels.tolist() == [[1, 3, 5], [0, 1, 0], [0, 0, 0]]

    assert SOUND.lengths(np.array([[800, 0], [320, 0], [0, 0]])).tolist() == [3, 1, 0]
    heard = SOUND.collate([x.get("sound") for x in examples], 3)
    assert heard["length"].tolist() == [800, 320, 0]
    for row, length in zip(heard["waveform"], heard["length"], strict=True):
        expected = np.pad(chord(length / 16_000, 16_000), (0, 960 - length))
        assert row == pytest.approx(expected, abs=1e-4)
    assert [SOUND.tokens(x) for x in (0, 1500, 1501)] == [1, 1500, 3000]


def test_silence_makes_no_duplicates():
    row = Row("", {})
    assert SOUND.key(row, np.zeros(9)) == 0 != SOUND.key(row, np.ones(9))
