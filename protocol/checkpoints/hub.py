"""Models on the Hugging Face hub, and in its cache on this machine.

The hub client is slow to import, so only the functions that need it import it.
"""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from glob import escape
from pathlib import Path
from typing import Self

from ..errors import StartupError


def _isolated() -> bool:
    return os.environ.get("DUO_ISOLATED") == "1"


@dataclass(frozen=True)
class HubModel:
    """A model named `OWNER/NAME[/SUBFOLDER][@REVISION]`."""

    name: str
    repository: str
    # Empty, or with a slash at its end.
    subfolder: str
    revision: str | None

    @classmethod
    def parse(cls, name: str) -> Self:
        path, _, revision = name.partition("@")
        parts = path.rstrip("/").split("/")
        return cls(name, "/".join(parts[:2]), "".join(f"{part}/" for part in parts[2:]), revision or None)

    def cached(self) -> Path | None:
        """The model's folder in the cache, which may hold only some of its files."""
        from huggingface_hub import errors, snapshot_download

        with suppress(errors.LocalEntryNotFoundError, errors.HFValidationError):
            snapshot = snapshot_download(
                self.repository, revision=self.revision, ignore_patterns="*", local_files_only=True
            )
            return Path(snapshot, self.subfolder)
        return None

    def pinned(self, folder: Path) -> Self:
        """The same model at the commit to which `folder`, in the cache, belongs."""
        return replace(self, revision=folder.parts[-1 - self.subfolder.count("/")])

    def listing(self) -> set[str] | None:
        """The paths that the hub has under the model's folder. None if the cache holds no record of them."""
        from huggingface_hub import errors, get_cached_repo_tree

        try:
            paths = [file.path for file in get_cached_repo_tree(self.repository, revision=self.revision)]
        except errors.CachedRepoTreeNotFoundError:
            return None
        return {path.removeprefix(self.subfolder) for path in paths if path.startswith(self.subfolder)}

    def download(self, patterns: Iterable[str], deep: bool = False) -> Path:
        """The model's folder in the cache, with the files that match. Only with `deep` may they be in subfolders."""
        from huggingface_hub import constants, snapshot_download
        from huggingface_hub.utils.tqdm import disable_progress_bars

        if not sys.stderr.isatty():
            disable_progress_bars()
        folder = escape(self.subfolder)
        try:
            snapshot = snapshot_download(
                self.repository,
                revision=self.revision,
                allow_patterns=[folder + pattern for pattern in patterns],
                ignore_patterns=None if deep else f"{folder}*/*",
                local_files_only=_isolated() or constants.HF_HUB_OFFLINE,
            )
        except Exception as error:  # The hub client raises its own errors, its HTTP library's and the system's.
            raise StartupError(self._advice(error)) from None
        return Path(snapshot, self.subfolder)

    def _advice(self, error: Exception) -> str:
        from huggingface_hub import constants, errors

        log_in = "log in with `hf auth login` or set HF_TOKEN"
        if isinstance(error, errors.GatedRepoError):
            return f"{self.name} is gated; ask for access at {constants.ENDPOINT}/{self.repository}, then {log_in}"
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{self.repository} has no revision {self.revision}; name a branch, a tag or a commit after the @"
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return (
                f"{self.name} is not a folder, and the hub shows no model {self.repository}; "
                f"check the spelling or, if the model is private, {log_in}"
            )
        if _isolated():
            cause = f"{self.name} is neither a folder nor whole in the hub cache, and DUO_ISOLATED=1 forbids downloads"
        else:
            first_line = str(error).strip().partition("\n")[0]
            cause = f"{self.name} is not a folder, and fetching it from the hub failed: {first_line}"
        # A download by commit leaves no record of which commit `main` is.
        snapshots = Path(constants.HF_HUB_CACHE, f"models--{self.repository.replace('/', '--')}", "snapshots")
        if not self.cached() and (commit := max(snapshots.glob("*"), key=os.path.getmtime, default=None)):
            cause += f"; to use the commit that is cached, name {self.name.partition('@')[0]}@{commit.name}"
        return cause
