// What the commands print: results on stdout, progress and remarks on stderr.
#pragma once

#include "bench/bench.h"
#include "checkpoint/jobs/verify.h"

namespace nybble::cli {

/// Throws if stdout cannot take it, unless its reader has gone.
void write_out(const std::string& text);

/// One line on stdout, and one on stderr. Both escape control characters, and the second never fails.
template <class... Values>
void result(fmt::format_string<Values...> format, Values&&... values) {
  write_out(printable(formatted(format, std::forward<Values>(values)...)) + "\n");
}

template <class... Values>
void remark(fmt::format_string<Values...> format, Values&&... values) {
  std::fputs((printable(formatted(format, std::forward<Values>(values)...)) + "\n").c_str(), stderr);
}

void print_json(const Json& value);

std::string size_text(size_t bytes);

Progress progress_on_stderr();
void print_warnings(const std::vector<std::string>& warnings);
void print_summary(const RewriteSummary& summary, std::string_view format, std::string_view destination);
void write_report(const RewriteSummary& summary, const fs::path& path);
void print_inspection(const Checkpoint& checkpoint, bool json);
void print_verdict(const Checkpoint& checkpoint, const Verdict& verdict, bool json);
void print_bench(const std::vector<bench::Request>& requests, const Device& device, bool json);

}  // namespace nybble::cli
