"""Weights & Biases and MLflow behind one interface. Each client takes its address and keys from its own variables."""

import hashlib
import re
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple, Protocol

from rlaunch.runs import home
from rlaunch.runs.files import wait_for_lock

Rows = Mapping[int, Mapping[str, float]]


class Description(NamedTuple):
    project: str
    name: str
    settings: dict[str, Any]
    labels: list[str]


class Tracker(Protocol):
    """Made from a description, and from the id that an earlier launch got, if any."""

    id: str
    address: str

    def log(self, rows: Rows) -> None: ...

    def finish(self, state: str) -> None: ...


class Wandb:
    MAX_TAG_LENGTH = 64

    def __init__(self, description: Description, earlier_id: str | None) -> None:
        import wandb

        self.id = earlier_id or secrets.token_hex(6)
        # Left on, these would describe the mirror's own process, and upload the user's code and packages.
        quiet = wandb.Settings(
            console="off", silent=True, disable_git=True, disable_code=True, x_save_requirements=False,
            x_disable_meta=True, x_disable_stats=True, x_disable_machine_info=True,
        )  # fmt: skip
        tags = [label[: self.MAX_TAG_LENGTH] for label in description.labels]
        project = re.sub(r"[/\\#?%:]", "-", description.project)[:128]  # what it refuses in a name
        self._run = wandb.init(
            project=project, name=description.name, id=self.id, resume="allow", tags=tags or None,
            config=description.settings, allow_val_change=True, settings=quiet,
        )  # fmt: skip
        # The client's own step must never go back, which ours does at a resume.
        self._run.define_metric("*", step_metric="step")
        self.address = self._run.dir.removesuffix("/files") if self._run.offline else self._run.url

    def log(self, rows: Rows) -> None:
        for step, values in rows.items():
            self._run.log({**values, "step": step})

    def finish(self, state: str) -> None:
        self._run.summary["state"] = state
        self._run.finish(exit_code=int(state == "failed"))


class Mlflow:
    STATES = {"finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}

    def __init__(self, description: Description, earlier_id: str | None) -> None:
        import mlflow

        self._description, self._is_described = description, False
        # MLflow builds a new local store as it opens it, and two that do so together spoil it.
        is_local = not mlflow.get_tracking_uri().startswith(("http", "databricks"))
        with wait_for_lock(home.private_folder() / "mlflow.lock") if is_local else nullcontext():
            self._client = mlflow.MlflowClient()
            self.id = earlier_id if earlier_id and self._exists(earlier_id) else self._create()
        self.address = f"run {self.id} of the experiment {description.project}"

    def _exists(self, run_id: str) -> bool:
        from mlflow.exceptions import MlflowException

        try:
            return self._client.get_run(run_id).info.lifecycle_stage == "active"
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    def _create(self) -> str:
        client, project = self._client, self._description.project
        found = client.get_experiment_by_name(project)
        experiment = found.experiment_id if found else client.create_experiment(project)
        return client.create_run(experiment, run_name=self._description.name).info.run_id

    @staticmethod
    def _key(name: str) -> str:
        """MLflow allows few characters, and only a name that would also be a plain relative path."""
        key = re.sub(r"[^\w. /-]|^[./]|/$|(?<=/)[./]", "_", name[:240]) or "_"
        # The digest keeps acc@1 and acc%1 apart.
        return key if key == name else f"{key}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:6]}"

    def _describe(self) -> None:
        """A parameter can never change, so a value that a resume changed becomes a tag."""
        from mlflow.entities import Param, RunTag

        known = self._client.get_run(self.id).data.params
        settings = {self._key(key): str(value)[:6000] for key, value in self._description.settings.items()}
        params = [Param(key, value) for key, value in settings.items() if key not in known]
        tags = [RunTag(self._key(f"now.{k}"), value) for k, value in settings.items() if known.get(k, value) != value]
        tags += [RunTag("labels", ", ".join(self._description.labels))] * bool(self._description.labels)
        self._client.log_batch(self.id, params=params, tags=tags)
        self._client.update_run(self.id, status="RUNNING")
        self._is_described = True

    def log(self, rows: Rows) -> None:
        from mlflow.entities import Metric

        if not self._is_described:  # not in __init__, where a failure would lose the new run's id
            self._describe()
        now = int(time.time() * 1000)
        points = [Metric(self._key(key), value, now, step) for step, row in rows.items() for key, value in row.items()]
        if points:
            self._client.log_batch(self.id, metrics=points)

    def finish(self, state: str) -> None:
        self._client.set_terminated(self.id, self.STATES[state])


TRACKERS: dict[str, Callable[[Description, str | None], Tracker]] = {"wandb": Wandb, "mlflow": Mlflow}
