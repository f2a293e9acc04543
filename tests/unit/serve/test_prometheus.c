#include <criterion/criterion.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/serve/process_store_metrics.h"
#include "tools/snapctl/serve/prometheus.h"

Test(prometheus, a_family_stays_together_and_labels_stay_text) {
    AUTO_JSON json_t *prometheus = json_object();
    prometheus_add_with(prometheus, "a_total", "A.", NULL, "tag", "\"} 1\n\\\r\xff", json_count(1));
    prometheus_add(prometheus, "b", "B.", NULL, json_count(1ULL << 45));
    prometheus_add_with(prometheus, "a_total", "A.", NULL, "tag", "", json_seconds(NS_PER_MS));
    AUTO_FREE char *text = prometheus_text(prometheus);
    cr_expect_str_eq(text, "# HELP gpusnap_a_total A.\n"
                           "# TYPE gpusnap_a_total counter\n"
                           "gpusnap_a_total{tag=\"\\\"} 1\\n\\\\\\\\x0d\xef\xbf\xbd\"} 1\n"
                           "gpusnap_a_total{tag=\"\"} 0.001\n"
                           "# HELP gpusnap_b B.\n"
                           "# TYPE gpusnap_b gauge\n"
                           "gpusnap_b 35184372088832\n");
}

Test(prometheus, a_stats_gives_counters_and_a_cumulative_histogram) {
    const struct stats stats = {
        .operations =
            {[OPERATION_SUSPEND] = {3, 1, 1500 * NS_PER_MS}, [OPERATION_DUMP] = {0, 9, 0}},
        .stored_bytes = 4096,
        .idle_sleeps = 5,
        .evictions = 6,
        .wakes = {[0] = 1, [4] = 2, [WAKE_BUCKETS - 1] = 4},
        .wake_ns = 200250 * NS_PER_MS,
    };
    static const char *const lines[] = {
        "\ngpusnap_process_operations_total{pid=\"7\",operation=\"suspend\"} 3\n",
        "\ngpusnap_process_operations_total{pid=\"7\",operation=\"resume\"} 0\n",
        "\ngpusnap_process_operation_seconds_total{pid=\"7\",operation=\"suspend\"} 1.5\n",
        "\ngpusnap_process_operation_failures_total{pid=\"7\",operation=\"suspend\"} 1\n",
        "\ngpusnap_process_operation_failures_total{pid=\"7\",operation=\"dump\"} 9\n",
        "\ngpusnap_process_stored_bytes_total{pid=\"7\"} 4096\n",
        "\ngpusnap_process_idle_sleeps_total{pid=\"7\"} 5\n",
        "\ngpusnap_process_evictions_total{pid=\"7\"} 6\n",
        "\n# TYPE gpusnap_process_wake_seconds histogram\n",
        "\ngpusnap_process_wake_seconds_bucket{pid=\"7\",le=\"0.05\"} 1\n",
        "\ngpusnap_process_wake_seconds_bucket{pid=\"7\",le=\"0.5\"} 1\n",
        "\ngpusnap_process_wake_seconds_bucket{pid=\"7\",le=\"0.75\"} 3\n",
        "\ngpusnap_process_wake_seconds_bucket{pid=\"7\",le=\"30\"} 3\n",
        "\ngpusnap_process_wake_seconds_bucket{pid=\"7\",le=\"+Inf\"} 7\n",
        "\ngpusnap_process_wake_seconds_sum{pid=\"7\"} 200.25\n",
        "\ngpusnap_process_wake_seconds_count{pid=\"7\"} 7\n",
    };
    AUTO_JSON json_t *prometheus = json_object(), *labels = json_pack("{ss}", "pid", "7");
    metrics_add_stats(prometheus, labels, &stats);
    AUTO_FREE char *text = prometheus_text(prometheus);
    for (size_t i = 0; i < COUNT_OF(lines); i++)
        cr_expect(strstr(text, lines[i]), "%s", lines[i]);
}

Test(prometheus, a_bucket_includes_its_bound) {
    cr_expect_eq(prometheus_wake_bucket(50 * NS_PER_MS), 0);
    cr_expect_eq(prometheus_wake_bucket(50 * NS_PER_MS + 1), 1);
    cr_expect_eq(prometheus_wake_bucket(UINT64_MAX), WAKE_BUCKETS - 1);
}
