// The benchmarks of the server's own work on the host, in process.
#pragma once

#include "bench/report.h"

namespace gemmd::bench {

void MeasureOverhead(const Reporter& reporter);
void MeasureStages(const Reporter& reporter);

}  // namespace gemmd::bench
