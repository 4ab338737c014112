// From a decoder's result to the next tokens: a head's screen, the sampler, and a round of speculation.
#include "backend/choose/screen.h"
#include "backend/choose/team.h"
#include "backend/product.h"
#include "call.h"
#include "ops/backends.h"
#include "ops/validate.h"

namespace nybble::python {
namespace {

Matrix logits_of(const Call& call) {
  const Matrix x = call.input();
  if (x.rows < 1 || x.cols < 1 || x.rows > INT32_MAX || x.cols > INT32_MAX / 2 ||
      x.rows * x.cols > INT32_MAX * int64_t{64})
    fail("expected logits with rows and columns, found [{}, {}]", x.rows, x.cols);
  return x;
}

template <class T>
T* array_if(const Call& call, const MaybeTensor& tensor, const char* role, size_t count) {
  return tensor ? call.array<T>(*tensor, role, count) : nullptr;
}

void run_argmax(const TorchTensor& x, const TorchTensor& indices, const TorchTensor& values,
                const TorchTensor& scratch) {
  const Call call(x);
  const Matrix logits = logits_of(call);
  const Argmax job{logits, call.array<int64_t>(indices, "the indices", logits.rows),
                   call.array<float>(values, "the values", logits.rows),
                   call.array<uint64_t>(scratch, "the scratch", 2 * logits.rows)};
  const nb::gil_scoped_release released;
  backend_of(call.device()).argmax(job, call.device());
}

void run_teams(const TeamJob& job, const Device& device) {
  const nb::gil_scoped_release released;
  backend_of(device).run_teams(job, device);
}

void run_sampling(const SamplingRules& rules, const TorchTensor& x, const MaybeTensor& seen,
                  const MaybeTensor& keys, const TorchTensor& tokens, const TorchTensor& scores) {
  Call call(x);
  const Matrix logits = logits_of(call);
  const auto rows = static_cast<int>(logits.rows);
  if (rules.temperature > 0 && !keys) fail("expected a key for each row that is sampled, found none");
  Ranks ranks{nullptr, static_cast<int>(logits.cols)};
  ranks.data =
      reinterpret_cast<uint32_t*>(call.workspace(rows * ranks.row_words() * sizeof(uint32_t)).data());
  const Ranking ranking{ranks, logits, array_if<bool>(call, seen, "the seen tokens", rows * logits.cols),
                        rules.penalty};
  const Sampling sampling{rules, ranks, array_if<int64_t>(call, keys, "the keys", rows),
                          call.array<int64_t>(tokens, "the tokens", rows),
                          call.array<float>(scores, "the scores", rows)};
  run_teams({ranking, rows * ranking.teams()}, call.device());
  run_teams({sampling, rows}, call.device());
}

/// The operands of a round, each of which has a row for every sequence.
class RoundOperands {
 public:
  explicit RoundOperands(const TorchTensor& text)
      : text_(text, "the text"), sequences_(static_cast<int>(text_.shape().at(0))) {}

  static int width(const TorchTensor& tensor) {
    return static_cast<int>(TensorView(tensor, "an operand").shape().back());
  }

  template <class T = int64_t>
  T* rows(nb::handle tensor, const char* role, int64_t each = 1) const {
    return static_cast<T*>(bytes_beside(text_.place(), tensor, role, sequences_ * each * sizeof(T)));
  }

  Texts texts(const TorchTensor& tokens, const TorchTensor& lengths) const {
    return {rows(tokens, "the text", width(tokens)), rows(lengths, "the lengths"), width(tokens)};
  }

  const Place& place() const { return text_.place(); }
  void run(const auto& job) const { run_teams({job, sequences_}, text_.device()); }

 private:
  TensorView text_;
  int sequences_;
};

void run_acceptance(const TorchTensor& text, const TorchTensor& lengths, const TorchTensor& draft,
                    const TorchTensor& chosen, const TorchTensor& scores, const TorchTensor& stops,
                    const MaybeTensor& seen, const TorchTensor& left, const TorchTensor& cached,
                    const TorchTensor& reached, const TorchTensor& reports) {
  const RoundOperands in(text);
  const int drafted = in.width(draft), verified = in.width(chosen), vocabulary = in.width(stops),
            stride = in.width(reports);
  if (stride < Acceptance::kReportFields + verified)
    fail("expected reports with room for {} tokens", verified);
  in.run(Acceptance{
      in.texts(text, lengths), in.rows(draft, "the draft", drafted), in.rows(chosen, "the tokens", verified),
      in.rows<float>(scores, "the scores", verified), drafted - 1, verified, vocabulary, stride,
      static_cast<bool*>(bytes_beside(in.place(), stops, "the stops", vocabulary)),
      seen ? in.rows<bool>(*seen, "the seen tokens", vocabulary) : nullptr, in.rows(left, "the tokens left"),
      in.rows<int32_t>(cached, "the cache's lengths"), in.rows<int32_t>(reached, "the cache's extents"),
      in.rows(reports, "the reports", stride)});
}

void run_lookup(const TorchTensor& text, const TorchTensor& lengths, int ngram, const TorchTensor& draft,
                const TorchTensor& matched) {
  const RoundOperands in(text);
  in.run(Lookup{in.texts(text, lengths), ngram, in.width(draft), in.rows(draft, "the draft", in.width(draft)),
                in.rows(matched, "the matches")});
}

size_t screen_bytes(const TorchTensor& head, int64_t tokens) {
  const TensorView view(head, "the head", Strides::any);
  const std::vector<int64_t> shape = view.shape();
  if (shape.size() != 2 || view.strides() != std::vector<int64_t>{shape[1], 1}) return 0;
  const Matrix weight = view.matrix();
  const bool suits = tokens <= kScreenTokens && tokens * weight.cols <= kMaxScreenInputs &&
                     weight.cols % kAtomCols == 0 && weight.rows <= INT32_MAX / 2 && !batch_invariant &&
                     backend_of(view.device()).can_screen(weight, view.device());
  return suits ? Screen{weight}.bytes() : 0;
}

Screen screen_of(const Call& call, const TorchTensor& head, const TorchTensor& codes, int64_t tokens) {
  const size_t bytes = screen_bytes(head, tokens);
  if (bytes == 0) fail("expected a head that can be screened for {} tokens", tokens);
  return {call.matrix(head, "the head"), call.array<int8_t>(codes, "the screen", bytes)};
}

void run_make_screen(const TorchTensor& head, const TorchTensor& codes) {
  const Call call(head);
  const Screen screen = screen_of(call, head, codes, 1);
  const nb::gil_scoped_release released;
  backend_of(call.device()).make_screen(screen, call.device());
}

void run_screened(const TorchTensor& x, const TorchTensor& head, const TorchTensor& codes,
                  const MaybeTensor& seen, int top_k, const TorchTensor& y, int draft_tokens) {
  Call call(x);
  const Matrix input = logits_of(call);
  const Screen screen = screen_of(call, head, codes, input.rows);
  const MutableMatrix logits = call.matrix(y, "the logits");
  check_matrix("the head", screen.head, screen.head.rows, input.cols, input.dtype);
  check_matrix("the logits", logits, input.rows, screen.head.rows, input.dtype);
  if (call.device().is_cuda() && !has_aligned_rows(input))
    fail("expected an input whose rows are aligned to 16 bytes");
  if (top_k < 1 || draft_tokens < 1 || input.rows % draft_tokens != 0)
    fail("expected to keep 1 or more logits, of whole drafts; found {}, and {} rows in drafts of {}", top_k,
         input.rows, draft_tokens);
  const ScreenedProduct job{
      screen,
      input,
      logits,
      array_if<bool>(call, seen, "the seen tokens", logits.rows * logits.cols),
      top_k,
      draft_tokens,
      reinterpret_cast<uint32_t*>(call.workspace(input.rows * kScreenGroups * sizeof(uint32_t)).data())};
  const nb::gil_scoped_release released;
  backend_of(call.device()).multiply_screened(job, call.device());
}

}  // namespace

void bind_choosing(nb::module_& m) {
  m.attr("MAX_SCREENED_TOP_K") = kMaxScreenedTopK;
  m.def("argmax", run_argmax, "x"_a, "indices"_a, "values"_a, "scratch"_a,
        "The scratch has two int64 for each row, which are zero before and after.");
  nb::class_<SamplingRules>(m, "SamplingRules")
      .def(nb::init<float, float, int, float, float>(), "penalty"_a, "temperature"_a, "top_k"_a, "top_p"_a,
           "min_p"_a);
  m.def("sample", run_sampling, "rules"_a, "logits"_a, "seen"_a.none(), "keys"_a.none(), "tokens"_a,
        "scores"_a);
  m.def("accept", run_acceptance, "text"_a, "lengths"_a, "draft"_a, "chosen"_a, "scores"_a, "stops"_a,
        "seen"_a.none(), "left"_a, "cached"_a, "reached"_a, "reports"_a);
  m.def("look_up", run_lookup, "text"_a, "lengths"_a, "ngram"_a, "draft"_a, "matched"_a);
  m.def("screen_bytes", screen_bytes, "head"_a, "tokens"_a,
        "Zero if the head cannot be screened for so many tokens.");
  m.def("make_screen", run_make_screen, "head"_a, "codes"_a);
  m.def("screened_logits", run_screened, "x"_a, "head"_a, "codes"_a, "seen"_a.none(), "top_k"_a, "y"_a,
        "draft_tokens"_a = 1);
}

}  // namespace nybble::python
