"""Lets the index of reports open its links under JupyterLab. `make lab` names this class."""

import re

from jupyter_server.base.handlers import AuthenticatedFileHandler

_OUR_PAGE = re.compile(r".*/reports/[^/]+/(report|error)\.html")


class ReportFiles(AuthenticatedFileHandler):
    """Serves files as JupyterLab does, but lets a link open one of our report or error pages."""

    def check_referer(self) -> bool:
        """Jupyter shows a page in a sandbox, whose links send no Referer, and then refuses them for that.

        The check stops other sites from including a file as a script. Going to one of our pages is not that,
        and still takes a login.
        """
        is_navigation = self.request.headers.get("Sec-Fetch-Mode") == "navigate"
        if is_navigation and _OUR_PAGE.fullmatch(self.request.path):
            return True
        return super().check_referer()
