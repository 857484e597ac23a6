"""The ensemble: from private rows to a histogram of votes for each query."""

import hashlib
import hmac
import os
import pickle
import re
from typing import Any

import joblib
import numpy as np
from tqdm.auto import tqdm

from accountants import SecureRandom, checks
from pate import rows, shards
from pate.ballots import Ballot, Ballots
from pate.faculty import Estimators, Shard, Task
from pate.histograms import Ints
from pate.learners import Classes, as_model, made_up_lesson
from pate.network import Network
from pate.rows import Rows


class Teachers:
    """``num_teachers`` copies of ``model``, each trained on its own shard.

    Args:
        model: A scikit-learn estimator, a :class:`Network`, or a function that makes a new PyTorch module.
        classes: Every possible label. This list is public, so do not read it from the private labels.
        folder: Keeps finished teachers, so that the same call goes on after an interruption. It is private.
        jobs: Processes for estimators; -1 is one for each core.
        seed: Fixes the partition and each teacher's randomness. Otherwise they come from a new key, which is
            kept in ``folder``.

    Privacy:
        Adding or removing one person, or one row where there are no ids, changes one teacher's votes. A
        teacher whose shard is empty or whose fit fails votes for a fixed class. The votes themselves are
        private.
    """

    def __init__(
        self,
        model: Any,
        *,
        num_teachers: int,
        classes: Rows,
        folder: str | os.PathLike[str] | None = None,
        jobs: int = -1,
        seed: int | None = None,
    ) -> None:
        self._model, self._classes = as_model("teacher", model), Classes(classes)
        self._count, self._folder = shards.check_teachers(num_teachers), folder
        self._key = None if seed is None else SecureRandom(seed=seed, stream="pate teachers").secret(32)
        self._jobs = jobs if jobs == -1 else checks.whole("jobs", jobs, least=1)
        self.private_failures = 0  # In the last vote, with empty shards. Not noised.

    @property
    def classes(self) -> Classes:
        return self._classes

    def stream(self, name: str) -> bytes:
        """64 random bytes that are the same after an interruption, and give no other name's away."""
        self._key = self._key or Ballots(self._folder).key()
        return hmac.digest(self._key, name.encode(), "sha512")

    def check(
        self, x: Rows, y: Rows, public: Rows, *, ids: Rows = None
    ) -> tuple[Rows, Ints, list[bytes] | None]:
        """Refuse what cannot be trained on. Gives the rows, their class indices and their ids' text."""
        x, labels = rows.as_rows("x", x), self._classes.indices("y", y)
        names = None if ids is None else rows.texts("ids", ids)
        for name, values in (("y", labels), ("ids", names)):
            if values is not None and len(values) != rows.count(x):
                raise ValueError(
                    f"{name} has {len(values)} values and x has {rows.count(x)} rows; give one each"
                )
        if self._count > len(labels):
            raise ValueError(
                f"num_teachers is {self._count}, more than the {len(labels)} private rows; use far fewer"
            )
        ours, theirs = (getattr(table, "shape", (0,))[1:] for table in (x, public))
        if ours and theirs and ours != theirs:
            raise ValueError(f"private rows have shape {ours} and public rows {theirs}; they must be alike")
        if hasattr(x, "columns") and hasattr(public, "columns") and list(x.columns) != list(public.columns):
            raise ValueError(
                f"private rows have the columns {list(x.columns)!r:.200} and public rows "
                f"{list(public.columns)!r:.200}; they must be alike"
            )
        return x, labels, names

    def vote(
        self,
        x: Rows,
        y: Rows,
        queries: Rows,
        *,
        ids: Rows = None,
        features: Any = None,
        progress: bool = True,
    ) -> Ints:
        """Train each teacher, count its votes and drop it. Gives private (queries, classes) counts.

        Args:
            queries: Public rows.
            ids: Each row's person. Without them a row is placed by its content, so give rows as they were
                read.
            features: A transformer that was fitted on public rows. Each shard goes through it separately.
        """
        if queries is None or not rows.count(queries := rows.as_rows("queries", queries)):
            raise ValueError("queries is empty; PATE needs public rows for the teachers to label")
        x, labels, names = self.check(x, y, queries, ids=ids)
        faculty = self._rehearsed(queries, features)
        contents = []
        if names is None or self._folder is not None:
            contents = [
                digest + str(label).encode() for digest, label in zip(rows.digests(x), labels, strict=True)
            ]
        ballots, key = Ballots(self._folder), self.stream("partition")
        members = shards.members(shards.assign(names or contents, self._count, key), self._count)

        def shard_of(teacher: int) -> Shard:
            own = members[teacher]
            return Shard(rows.take(x, own), labels[own], self.stream(f"teacher {teacher}"))

        fingerprints = [""] * self._count
        if self._folder is not None:
            shared = (*faculty.identity(), features, self._classes.labels, list(rows.digests(queries)))
            common = key + _fingerprint(shared)
            fingerprints = [
                hashlib.sha256(
                    b"".join([common, b"%d/" % teacher, *(contents[row] for row in own)])
                ).hexdigest()
                for teacher, own in enumerate(members)
            ]

        size, classes = rows.count(queries), len(self._classes)
        votes, self.private_failures, waiting = np.zeros((size, classes), np.int64), 0, []

        def add(ballot: Ballot) -> None:
            votes[np.arange(size), ballot.classes] += 1
            self.private_failures += ballot.failed

        for teacher, fingerprint in enumerate(fingerprints):
            if (kept := ballots.read(teacher, fingerprint, queries=size, classes=classes)) is None:
                waiting.append(teacher)
            else:
                add(kept)
        shown = {
            "initial": self._count - len(waiting),
            "total": self._count,
            "disable": None if progress else True,
        }
        with tqdm(desc="Teachers", unit="teacher", leave=False, **shown) as bar:  # type: ignore[call-overload]
            for teacher, picks in faculty.run(waiting, shard_of, self._count) if waiting else ():
                # The fixed classes take turns, so that failures favour none of them.
                ballot = (
                    Ballot(np.full(size, teacher % classes), True) if picks is None else Ballot(picks, False)
                )
                ballots.write(teacher, fingerprints[teacher], ballot)
                add(ballot)
                bar.update()
        return votes

    def _rehearsed(self, queries: Rows, features: Any) -> Any:
        """Real failures are silent, so a model that can never work must be caught here, on public rows."""
        stand_in = Shard(*made_up_lesson(queries, self._classes), bytes(range(64)))
        task = Task(self._model, features, self._classes, queries)
        try:
            task = task._replace(queries=task.transformed(stand_in._replace(x=rows.copied(queries))))
            if not isinstance(self._model, Network):
                return Estimators(task, stand_in, jobs=self._jobs)
            from pate.stacks import Networks  # Imports torch.

            return Networks(task, stand_in)
        except Exception as error:
            raise ValueError(
                f"teacher fails on public rows with made-up labels, so it would fail on every shard: {error}"
            ) from error


def _fingerprint(values: tuple[Any, ...]) -> bytes:
    def of(value: Any) -> str:
        try:
            return joblib.hash(value, "sha1")
        except (pickle.PicklingError, AttributeError, TypeError):  # It holds a lambda, or the like.
            settings = value.get_params() if hasattr(value, "get_params") else value
            return re.sub(r" at 0x[0-9a-f]+", "", repr(settings))

    return repr(list(map(of, values))).encode()
