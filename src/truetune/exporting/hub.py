"""Uploads an export to a new repository on the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, get_token
from huggingface_hub.errors import RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from truetune.findings import UsageError


class Repository:
    """Refuses at once what would go wrong only after the export."""

    def __init__(self, name: str, public: bool) -> None:
        try:
            validate_repo_id(name)
            _, _ = name.split("/")
        except ValueError:
            raise UsageError(f"--push-to-hub takes OWNER/NAME, not {name!r}.") from None
        if not get_token():
            raise UsageError("--push-to-hub needs a token. Run `hf auth login`, or set HF_TOKEN.")
        self.name, self._public, self._api = name, public, HfApi()
        with _explained(f"Cannot reach {name} on the Hub", "Check the network and your token."):
            self._api.whoami()
            self._refuse_if_taken()

    def push(self, files: dict[str, Path]) -> str:
        """In one commit, so that nobody meets half a model. Returns the repository's address."""
        way_on = (
            "The export itself is whole: see to the cause, and push a new one or `hf upload` it."
        )
        with _explained(f"Cannot upload to {self.name}", way_on):
            url = self._api.create_repo(self.name, private=not self._public, exist_ok=True)
            self._refuse_if_taken()
            additions = [CommitOperationAdd(name, str(file)) for name, file in files.items()]
            self._api.create_commit(self.name, additions, commit_message="Add the model")
        return str(url)

    def _refuse_if_taken(self) -> None:
        try:
            found = self._api.model_info(self.name)
        except RepositoryNotFoundError:
            return
        if {file.rfilename for file in found.siblings or []} - {".gitattributes"}:
            raise UsageError(
                f"{self.name} holds files, and is never overwritten. Give --push-to-hub a new name."
            )
        if not found.private and not self._public:
            raise UsageError(f"{self.name} is public. Give --public, or --push-to-hub a new name.")
        if found.private and self._public:
            raise UsageError(f"{self.name} is private. Leave --public out, or give a new name.")


@contextmanager
def _explained(what: str, fix: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # the client's kinds of error change with its HTTP library
        raise UsageError(f"{what}. {fix} Cause: {' '.join(str(error).split())[:300]}") from None
