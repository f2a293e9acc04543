#include "tools/snapctl/base/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include "tools/snapctl/base/text.h"

#define REDRAW_NS (50 * NS_PER_MS)
#define FULL_BAR "########################"
#define BAR_WIDTH ((int)sizeof FULL_BAR - 1)

static _Atomic uint64_t drawn_ns; /* 0 while the line is clear */
static bool hidden;

__attribute__((format(printf, 1, 2))) static void draw(const char *format, ...) {
    struct winsize window;
    if (hidden || monotonic_ns() - drawn_ns < REDRAW_NS ||
        ioctl(STDERR_FILENO, TIOCGWINSZ, &window) < 0)
        return;
    drawn_ns = monotonic_ns();

    AUTO_FREE char *line = TEXT_OF_ARGUMENTS(format);
    /* A line that wrapped could not be drawn over. */
    (void)fprintf(stderr, "\r%.*s\033[K", (window.ws_col ? window.ws_col : 80) - 1, line);
}

void progress_show(const char *label, uint64_t done_bytes, uint64_t total_bytes) {
    double share = (double)MIN(done_bytes, total_bytes) / (double)MAX(total_bytes, 1);
    struct size_text total = size_text(total_bytes);
    draw("%s [%-*.*s] %3.0f%%%s%s", label, BAR_WIDTH, (int)(share * BAR_WIDTH), FULL_BAR,
         share * 100, total_bytes ? " of " : "", total_bytes ? total.text : "");
}

void progress_show_wait(const char *label) {
    draw("%s...", label);
}

void progress_hide(void) {
    hidden = true;
}

void progress_clear(void) {
    if (drawn_ns)
        (void)fputs("\r\033[K", stderr);
    drawn_ns = 0;
}
