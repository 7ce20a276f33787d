"""What a running scan says of itself: its session in the journal, and the explorer's heading."""

from dataclasses import replace
from typing import Any

from tpu_magic.common.notices import inform
from tpu_magic.explorer import Explorer, Row
from tpu_magic.scanning.view import heading_of
from tpu_magic.storage import RunWriter, Session


class Status:
    def __init__(
        self,
        writer: RunWriter,
        session: Session,
        reused: list[Row],
        *,
        deadline: float | None,
        is_open_ended: bool,
        is_shown: bool,
    ) -> None:
        self.session = session
        self._writer, self._is_shown = writer, is_shown
        heading = replace(heading_of(writer.run, session), reused=len(reused), deadline=deadline)
        self.explorer = Explorer(
            replace(heading, planned=None) if is_open_ended else heading, reused
        )

    def show(self) -> None:
        if self._is_shown:
            self.explorer.show()

    def update(self, **changes: Any) -> None:
        """Change fields that the session and the heading share, and store the session."""
        if any(getattr(self.session, name) != value for name, value in changes.items()):
            self.session = replace(self.session, **changes)
            self.explorer.update_heading(**changes)
        if self.session is not self._writer.run.session:
            self._writer.add(self.session)

    def add_detail(self, name: str, value: Any) -> None:
        if self.session.details.get(name) != value:
            self.session = replace(self.session, details=self.session.details | {name: value})
            self.update()

    def remark(self, sentence: str) -> None:
        """Add it to the summary, which `load` shows too."""
        self.update(remarks=[*self.session.remarks, sentence])
        self.say_unless_shown(sentence)

    def say_unless_shown(self, sentence: str) -> None:
        """For what the explorer shows anyway, as nothing is said twice."""
        if not self._is_shown:
            inform(sentence)
