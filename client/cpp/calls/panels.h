// A large product whose rows travel both ways.
//
// B goes to the server first. Then each panel of A's rows is a call of its own, which brings back
// its rows of D, and the calls run side by side. So the upload, the work and the download overlap,
// and the server never holds all of A or D.
#pragma once

#include <optional>

#include "client/cpp/replicas/instance.h"
#include "gemmd/program.h"

namespace gemmd::client {

// Whether `program` is a product that RunInPanels can run, and that is large enough to gain.
bool SuitsPanels(const Program& program, const CallOptions& options);

// Nothing if the server's messages are too small for panels, or if it finds fault with one: the
// whole product must then run, or be refused in its own terms. Throws Error.
std::optional<ProgramResult> RunInPanels(Instance& instance, const Program& program,
                                         const CallContext& context);

}  // namespace gemmd::client
