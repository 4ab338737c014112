// What the commands print: results on stdout, progress and remarks on stderr.
#pragma once

#include "bench/bench.h"
#include "checkpoint/rewrite.h"

namespace nybble::cli {

RewriteOptions with_progress();
void print_summary(const RewriteSummary& summary, std::string_view format, std::string_view destination);
void print_inspection(const Checkpoint& checkpoint, bool json);
void print_bench(const std::vector<bench::Request>& requests, const Device& device, bool json);

}  // namespace nybble::cli
