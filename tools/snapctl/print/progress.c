#include "tools/snapctl/print/progress.h"

#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "common/base/util.h"

#define REDRAW_NS (50 * NS_PER_MS)
#define BAR_WIDTH 24

static uint64_t drawn_ns; /* 0 while the line is clear */

void progress_show(const char *label, uint64_t done_bytes, uint64_t total_bytes) {
    struct winsize window;
    if (monotonic_ns() - drawn_ns < REDRAW_NS || ioctl(STDERR_FILENO, TIOCGWINSZ, &window) < 0)
        return;
    drawn_ns = monotonic_ns();

    char line[160];
    if (total_bytes) {
        double share = (double)MIN(done_bytes, total_bytes) / (double)total_bytes;
        (void)snprintf(line, sizeof line, "%s [%-*.*s] %3.0f%%  %s of %s", label, BAR_WIDTH,
                       (int)(share * BAR_WIDTH), "########################", share * 100,
                       size_text(done_bytes).text, size_text(total_bytes).text);
    } else {
        (void)snprintf(line, sizeof line, "%s...", label);
    }
    /* A line that wrapped could not be drawn over. */
    (void)fprintf(stderr, "\r%.*s\033[K", (window.ws_col ? window.ws_col : 80) - 1, line);
}

void progress_clear(void) {
    if (drawn_ns)
        (void)fputs("\r\033[K", stderr);
    drawn_ns = 0;
}
