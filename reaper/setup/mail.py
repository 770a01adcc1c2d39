"""Mail a problem or its end through the host's sendmail.

A lock's name and content are untrusted. They reach sendmail only on its standard input, and never as arguments.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from email import policy
from email.message import EmailMessage

from reaper.linux import machine
from reaper.setup import SetupError, service
from reaper.text import printable

_PLACES = "/usr/sbin:/usr/lib:/usr/local/sbin:/usr/bin:/usr/local/bin"
_TIMEOUT = 25  # shorter than the hook's, since killing the hook would not stop sendmail's unit
_MAX_SUBJECT = 200


def address(text: str) -> str:
    """Raises ValueError unless it is a user's name or a plain address, or several with commas between."""
    one = r"\w[\w.+=-]{0,63}(@[A-Za-z0-9][A-Za-z0-9.-]{0,252})?"
    if not all(re.fullmatch(one, part.strip(" "), re.ASCII) for part in text.split(",")):
        raise ValueError(f"{text[:60]!r} is not a mail address; write it like ops@example.org, or root")
    return text.replace(" ", "")


def find_sendmail() -> str:
    sendmail = shutil.which("sendmail", path=_PLACES)
    if sendmail is None:
        raise SetupError("there is no sendmail to send mail with; install postfix, exim4 or msmtp-mta first")
    return sendmail


def send_test(to: str) -> None:
    body = "The reaper on this host will mail you when a job is blocked or overdue, and again when that has ended."
    _send(to, "test mail", [body])


def send_event(to: str, fields: Mapping[str, str]) -> None:
    """`fields` is the environment of an `on_problem` hook."""
    if "MESSAGE" not in fields:
        raise SetupError("--send-mail is for `on_problem`; for a test mail, use --mail")
    job = fields.get("REAPER_JOB")
    path = fields.get("REAPER_LOCK") or fields.get("REAPER_WATCH", "")
    problem = fields.get("REAPER_CAUSE") or fields.get("REAPER_PROBLEM", "problem")
    has_ended = fields.get("REAPER_EVENT") == "resolved"
    subject = f"{'resolved' if has_ended else problem}: {job or path}"
    step = fields.get("REAPER_NEXT_STEP")
    details = {
        "Job": job,
        "Why": None if has_ended else fields.get("REAPER_WHY"),
        "Lock": fields.get("REAPER_LOCK"),
        "Directory": fields.get("REAPER_WATCH"),
        "Next step": None if has_ended else step or "run `reaper status`",
    }
    message = fields["MESSAGE"].removesuffix(f" Next step: {step}")
    _send(to, subject, [message, "", *(f"{label}: {value}" for label, value in details.items() if value)])


def _send(to: str, subject: str, lines: list[str]) -> None:
    """Raises SetupError unless sendmail has accepted the mail."""
    # Python decodes an encoded word in a header's value, and one can hold a line break.
    subject = printable(f"reaper on {machine.host_name()}: {subject}").replace("=?", "= ?")
    # Lines stay whole up to SMTP's limit, so that a command can be pasted from a plain mailbox.
    message = EmailMessage(policy.default.clone(max_line_length=998))
    message["To"] = to
    message["Subject"] = subject[:_MAX_SUBJECT]
    message["Auto-Submitted"] = "auto-generated"
    message.set_content("".join(f"{printable(line)}\n" for line in lines))
    try:
        done = subprocess.run(
            _command(), input=bytes(message), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=_TIMEOUT + 3
        )
    except subprocess.TimeoutExpired:
        raise SetupError(f"the mail to {to} was not accepted within {_TIMEOUT}s") from None
    if done.returncode:
        said = " ".join(os.fsdecode(done.stdout).split())[:300]
        raise SetupError(f"the mail to {to} was not accepted: {said or f'exit status {done.returncode}'}")


def _command() -> list[str]:
    sendmail = [find_sendmail(), "-i", "-t"]
    if os.geteuid() != 0 or not service.has_systemd():
        return sendmail
    # Within the daemon's NoNewPrivileges, a setuid or setgid sendmail fails. So it gets a unit of its own,
    # where exim's delivery may go on after sendmail has returned.
    limits = ["--property=KillMode=process", f"--property=RuntimeMaxSec={_TIMEOUT}"]
    return ["systemd-run", "--quiet", "--wait", "--pipe", "--collect", "--description=reaper mail", *limits, *sendmail]
