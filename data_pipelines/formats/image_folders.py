"""A folder of images as a table. Each image's class is the name of the subfolder that it is in."""

from collections.abc import Iterator

from etils import epath

from data_pipelines.errors import UserError
from data_pipelines.formats import files
from data_pipelines.formats.tables import Record, Table

SUFFIXES = (
    ".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic",
    ".heif",
)  # fmt: skip


def is_image(path: epath.Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def files_under(folder: epath.Path) -> Iterator[epath.Path]:
    for path in files.visible(folder):
        yield from files_under(path) if not is_image(path) and path.is_dir() else [path]


def open_table(folder: epath.Path) -> Table:
    found = list(files_under(folder))
    images, others = [x for x in found if is_image(x)], [x for x in found if not is_image(x)]
    if not images:
        raise UserError(f"{folder} is a folder without images. Give a table, such as test.csv.")

    def records() -> Iterator[Record]:
        for path in images:
            *above, name = path.relative_to(folder).parts
            cells = {"id": "/".join([*above, name]), "image": str(path), "label": above or None}
            # Otherwise a split's folder with an unusual name could pass for a class.
            too_deep = "it is more than one folder down, so its class is unclear" * (len(above) > 1)
            yield Record(str(path), cells, too_deep)

    note = f"unread files: {len(others):,}, such as {others[0].name}" if others else ""
    return Table(folder, ["id", "image", "label"], records, note)
