#include "tools/snapctl/base/progress.h"

#include <inttypes.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "tools/snapctl/base/text.h"

#define REDRAW_NS (50 * NS_PER_MS)
#define STALE_NS NS_PER_S /* a label that was not renewed for so long has ended */
#define FULL_BAR "########################"
#define BAR_WIDTH ((int)sizeof FULL_BAR - 1)

/* No lock, since snapctl forks. A race between threads costs one drawing. */
static const char *_Atomic whole, *_Atomic shown; /* `shown` is NULL while the line is empty */
static _Atomic uint64_t since_ns, drawn_ns;
static _Atomic pid_t bar_thread; /* 0 unless a bar is shown */
static _Atomic bool hidden;

static bool is_current(const char *label) {
    return label == shown && monotonic_ns() - drawn_ns < STALE_NS;
}

__attribute__((format(printf, 3, 4))) static void draw(const char *label, pid_t thread,
                                                       const char *format, ...) {
    struct winsize window;
    if (hidden || (label == shown && monotonic_ns() - drawn_ns < REDRAW_NS) ||
        ioctl(STDERR_FILENO, TIOCGWINSZ, &window) < 0)
        return;
    if (!is_current(label))
        since_ns = monotonic_ns();
    drawn_ns = monotonic_ns();
    shown = label;
    bar_thread = thread;

    AUTO_FREE char *line = TEXT_OF_ARGUMENTS(format);
    /* A line that wrapped could not be drawn over. */
    (void)fprintf(stderr, "\r%.*s\033[K", (window.ws_col ? window.ws_col : 80) - 1, line);
}

void progress_show(const char *label, uint64_t done_bytes, uint64_t total_bytes) {
    if (bar_thread && bar_thread != gettid() && is_current(shown))
        return;
    double share = (double)MIN(done_bytes, total_bytes) / (double)MAX(total_bytes, 1);
    struct size_text total = size_text(total_bytes);
    draw(label, gettid(), "%s [%-*.*s] %3.0f%%%s%s", label, BAR_WIDTH, (int)(share * BAR_WIDTH),
         FULL_BAR, share * 100, total_bytes ? " of " : "", total_bytes ? total.text : "");
}

void progress_show_wait(const char *label) {
    uint64_t seconds = is_current(label) ? (monotonic_ns() - since_ns) / NS_PER_S : 0;
    draw(label, 0, "%s...%s", label, seconds ? short_text(" %" PRIu64 " s", seconds).text : "");
}

void progress_clear(void) {
    const char *label = whole;
    if (label)
        progress_show_wait(label);
    else
        progress_wipe();
}

void progress_start(const char *label) {
    whole = label;
    progress_clear();
}

void progress_stop(void) {
    progress_start(NULL);
}

void progress_wipe(void) {
    if (shown && !hidden)
        (void)fputs("\r\033[K", stderr);
    shown = NULL;
    bar_thread = 0;
}

void progress_hide(void) {
    progress_wipe();
    hidden = true;
}
