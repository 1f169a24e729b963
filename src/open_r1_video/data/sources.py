"""From a command's settings to its files' rows, each with the reader that understands them."""

import os
from pathlib import Path

from open_r1_video.data.dataset import Source
from open_r1_video.data.formats.fields import Fields, parse_field_map
from open_r1_video.data.formats.files import read_rows
from open_r1_video.data.media.locator import Locator
from open_r1_video.data.samples import RowReader
from open_r1_video.errors import UserError
from open_r1_video.old_paths import forward_names
from open_r1_video.settings.context import TeacherContextConfig
from open_r1_video.settings.data import DataConfig
from open_r1_video.settings.fields import listed
from open_r1_video.settings.prompts import DEFAULT_PROMPT_TEMPLATE


def open_sources(
    config: DataConfig,
    files: str | list[str] | None,
    context: TeacherContextConfig | None = None,
    prompt_template: str = DEFAULT_PROMPT_TEMPLATE,
    context_field: str | None = "teacher_context",
) -> list[Source]:
    """Each file's rows, and its reader."""
    paths, folders = listed(files), listed(config.video_base_dir)
    if len(folders) > 1 and len(folders) != len(paths):
        raise UserError(f"--video_base_dir names {len(folders)} folders for {len(paths)} files; give one, or one each")
    sources: list[Source] = []
    names = source_names(paths)
    for at, path in enumerate(paths):
        folder = media_folder(folders[at % len(folders)] if folders else None, path)
        reader = make_reader(config, folder, context, prompt_template, context_field)
        reader.source = names[at]
        sources.append((read_rows(path, config.encoding, reader.fields.knows), reader))
    return sources


def source_names(paths: list[str]) -> list[str]:
    """For metrics: the files' own names where those differ. A lone file needs none."""
    stems = [Path(path).stem for path in paths]
    if len(paths) == 1:
        return [""]
    return stems if len(set(stems)) == len(stems) else [f"{stem}_{at}" for at, stem in enumerate(stems, 1)]


def make_reader(
    config: DataConfig,
    folder: str | None,
    context: TeacherContextConfig | None = None,
    prompt_template: str = DEFAULT_PROMPT_TEMPLATE,
    context_field: str | None = "teacher_context",
) -> RowReader:
    """For rows whose relative media paths start at `folder`."""
    locate = Locator(folder, config.allow_urls, config.video_extension, config.frames_fps)
    fields = Fields(parse_field_map(config.field_map))
    return RowReader(locate, context, prompt_template, context_field, fields=fields, answer_format=config.answer_format)


def media_folder(video_base_dir: str | None, data_file: str | None) -> str | None:
    if video_base_dir is None:
        return os.path.dirname(os.path.abspath(data_file)) if data_file else None
    folder = os.path.expanduser(video_base_dir)
    if not os.path.isdir(folder):
        raise UserError(f"--video_base_dir {video_base_dir} is not a folder")
    return folder


__getattr__ = forward_names("settings.fields")
