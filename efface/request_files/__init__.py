"""Files of erasure requests: reading them, and reporting on each row. Nothing here erases.

```python
file = read_requests(data, "january.csv", Options(column="Requester email"))
outcomes = {request.row: erase(request.target) for request in file.requests}
write_report(stream, file, outcomes)
```
"""

from efface.request_files.limits import MAX_BYTES
from efface.request_files.options import Ambiguous, Choice, DateOrder, Options, Question
from efface.request_files.reader import read_requests
from efface.request_files.report import Outcome, write_report
from efface.request_files.rows import (
    BadRow,
    Cause,
    Duplicate,
    Key,
    LeftOut,
    Request,
    RequestFile,
    Row,
    Subject,
    Target,
)

__all__ = [
    "MAX_BYTES",
    "Ambiguous",
    "BadRow",
    "Cause",
    "Choice",
    "DateOrder",
    "Duplicate",
    "Key",
    "LeftOut",
    "Options",
    "Outcome",
    "Question",
    "Request",
    "RequestFile",
    "Row",
    "Subject",
    "Target",
    "read_requests",
    "write_report",
]
