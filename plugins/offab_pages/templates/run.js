// Reloads the tab when the run's state digest changes, as when a batch ends or a task is cleared.
const POLL_INTERVAL_MS = 5000;
const { url, state } = document.currentScript.dataset;
async function pollRunState() {
  if (!document.hidden) {
    const response = await fetch(url).catch(() => null);
    if (response?.status === 401) return;
    if (response?.ok && (await response.json()) !== state) return location.reload();
  }
  setTimeout(pollRunState, POLL_INTERVAL_MS);
}
setTimeout(pollRunState, POLL_INTERVAL_MS);

// Airflow's frame can't open a window or navigate its parent, so the report goes full screen.
document.addEventListener("click", (event) => {
  if (event.target.closest("#alone") && window !== top && document.fullscreenEnabled) {
    event.preventDefault();
    document.querySelector("iframe").requestFullscreen();
  }
});
