// The work behind the CPU's back end.
#pragma once

#include "backend/backend.h"
#include "cpu/kernels.h"

namespace nybble::cpu {

void run_pass(const AnyPass& pass, int64_t rows, int64_t pieces);

/// The maximum must be zero, if it is measured.
void quantize_input(const InputQuantizer& quantizer);

/// It quantises nothing: every target must have values.
void produce(const Prologue& job);

size_t workspace_bytes(const LinearArgs& args);
void linear(Products parts, const CpuKernel& kernel, float* workspace);

void add_dense_product(const Matrix& x, const Matrix& weight, const Matrix& addend, const MutableMatrix& y);

void make_screen(const Screen& screen);
void multiply_screened(const ScreenedProduct& job);

void join(const Join& job);
void choose_experts(const ExpertChoice& choice, const Chosen& chosen);

void append_to_cache(const AttentionJob& a);
void attend(const AttentionJob& a);
void run_delta(const DeltaJob& job);

}  // namespace nybble::cpu
