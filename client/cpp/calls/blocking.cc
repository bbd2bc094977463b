#include "client/cpp/calls/blocking.h"

#include <string>

#include "gemmd/v1/prepared.pb.h"

namespace gemmd::client {
namespace {

class UnaryRun {
 public:
  UnaryRun(Work& work, const CallContext& context) : work_(work), context_(context) {}

  ProgramResult Attempt(Instance& instance) {
    Fetches fetches;
    ProgramResult result = Compute(instance, fetches);
    if (!fetches.downloads.empty()) instance.transfers().Read(fetches.downloads, context_);
    return result;
  }

 private:
  ProgramResult Compute(Instance& instance, Fetches& fetches) {
    while (true) {
      const Payload& payload = *work_.Stage(instance, context_, /*may_block=*/true);
      try {
        if (!payload.form) return Send<v1::ExecuteResponse>(instance, *payload.program, fetches);
        v1::RunProgramRequest call;
        FillIn(payload.form, payload.data, call);
        return Send<v1::RunProgramResponse>(instance, call, fetches);
      } catch (const Error& error) {
        if (!work_.Recover(instance, error)) throw;
      }
    }
  }

  template <typename Response, typename Request>
  ProgramResult Send(Instance& instance, Request& request, Fetches& fetches) {
    const Footprint& footprint = work_.footprint();
    const bool changes = footprint.creates_buffers || !footprint.writes.empty();
    if (changes && context_.options.request_id.empty()) {
      if (request_id_.empty()) request_id_ = NewRequestId();
      request.mutable_options()->set_request_id(request_id_);
    }
    const auto response = instance.control().Attempt<Response>(request, context_.deadline);
    request_id_.clear();  // If a download fails, the program must run anew.
    return work_.Finish(instance, {response.results(), response.stats()}, fetches);
  }

  Work& work_;
  const CallContext& context_;
  std::string request_id_;  // The same in every attempt that has had no answer.
};

}  // namespace

ProgramResult RunBlocking(Router& router, Work& work, const CallContext& context) {
  UnaryRun run(work, context);
  return router.Run(Needs::Of(work.footprint()), context.deadline,
                    [&](Instance& instance) { return run.Attempt(instance); });
}

ProgramResult RunOnce(Instance& instance, Work& work, const CallContext& context) {
  return UnaryRun(work, context).Attempt(instance);
}

}  // namespace gemmd::client
