"""The footage that a model has been trained on, as digests in a file beside its weights."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from open_r1_video import outputs
from open_r1_video.config_files import read_yaml
from open_r1_video.data.fingerprints import Fingerprints
from open_r1_video.data.groups import Footage, Key, keys_of
from open_r1_video.data.samples import Sample
from open_r1_video.errors import UserError, one_line
from open_r1_video.models.saved import model_file
from open_r1_video.runs.files import CONFIG_FILE

FILE = "trained_on.json"


@dataclass(frozen=True)
class TrainedOn:
    """It covers the runs that the model started from, too."""

    keys: frozenset[str] = frozenset()  # of `data.groups`
    # Runs from before this file existed recorded only whole rows: by prompt template, their `Fingerprints.row`.
    rows: dict[str, frozenset[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> "TrainedOn":
        return cls(frozenset(key.digest for keys in keys_of(samples) for key in keys))

    @classmethod
    def read(cls, model: str | Path) -> "TrainedOn":
        """For a run, a checkpoint, an adapter or an export. It is empty for a model that is not ours."""
        folder = Path(model)
        if folder.name == "adapter" and (folder / CONFIG_FILE).is_file() and not (folder / FILE).is_file():
            return cls.read(folder.parent)
        file = model_file(str(model), FILE)
        try:
            if file:
                stored = json.loads(file.read_bytes())
                return cls(frozenset(stored["keys"]), {key: frozenset(rows) for key, rows in stored["rows"].items()})
            found = cls()
            for file in [*folder.glob("data.json"), *folder.glob("checkpoint-*/data.json")]:
                if file.with_name("checkpoint.json").is_file():
                    template = str(read_yaml(file.with_name(CONFIG_FILE)).get("prompt_template", ""))
                    found |= cls(rows={template: frozenset(json.loads(file.read_bytes())["rows"])})
            return found
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"cannot read {file}, which lists what the model trained on: {one_line(error)}") from None

    def save(self, folder: Path) -> None:
        stored = {"keys": sorted(self.keys), "rows": {key: sorted(rows) for key, rows in self.rows.items()}}
        outputs.write_text(folder / FILE, json.dumps(stored), overwrite=True)

    def includes(self, samples: Sequence[Sample | Footage], keys: list[list[Key]] | None = None) -> list[bool]:
        """For each row, whether the model has trained on its footage."""
        found = [False] * len(samples)
        for at, own in enumerate((keys or keys_of(samples)) if self.keys else ()):
            found[at] = any(key.digest in self.keys and key.identifies_footage() for key in own)
        for template, rows in self.rows.items():
            digest = Fingerprints(template, "teacher_context").row
            for at, sample in enumerate(samples):  # other kinds of row were recorded by id, which proves nothing
                found[at] |= isinstance(sample, Sample) and digest(sample) in rows
        return found

    def __contains__(self, sample: Sample) -> bool:
        return self.includes([sample])[0]

    def __bool__(self) -> bool:
        return bool(self.keys or self.rows)

    def __or__(self, other: "TrainedOn") -> "TrainedOn":
        both = {key: rows | other.rows.get(key, frozenset()) for key, rows in self.rows.items()}
        return TrainedOn(self.keys | other.keys, other.rows | both)
