// JupyterLab reads a file once, when its tab opens. This makes open tabs show the files that were just written.
function reloadTabs(paths) {
  const app = window.jupyterapp;
  if (!app) {
    // Only `make lab` lets a page reach the application. Elsewhere, each HTML viewer has a button for this.
    for (const viewer of document.querySelectorAll(".jp-HTMLViewer")) {
      viewer.parentElement.querySelector("[data-jp-item-name=refresh] .jp-ToolbarButtonComponent")?.click();
    }
    return;
  }
  for (const { context } of app.shell.widgets("main")) {
    // A tab with unsaved edits keeps them.
    if (context && !context.model.dirty && paths.some((path) => `/${context.path}`.endsWith(path))) {
      context.revert();
    }
  }
}
