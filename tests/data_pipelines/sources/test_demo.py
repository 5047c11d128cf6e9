from data_pipelines.modalities import images
from data_pipelines.settings import DataSettings
from data_pipelines.sources import demo


def test_the_demo_is_one_small_file_with_all_of_openmoji():
    source = demo.source(DataSettings(name="demo"))
    rows = {split: list(source.rows(split)) for split in source.splits}
    assert {split: len(some) for split, some in rows.items()} == {
        "train": 1341,
        "val": 190,
        "test": 383,
    }
    assert len({row.labels for row in rows["train"]}) == 9
    first = rows["train"][0]
    assert (first.id, first.labels) == ("1F9D0", ("smileys-emotion",))
    assert images.decode(first.inputs["image"]).size == (112, 112)
    assert demo.PATH.stat().st_size < 5_000_000
