// The inputs of a prepared program.
#pragma once

#include "gemmd/v1/prepared.pb.h"
#include "server/decode/decoder.h"

namespace gemmd::server {

// Gives each input's name to the matrix that `call` brings for it or, without a call, to a matrix
// of the declared shape that has no contents.
absl::Status DecodeInputs(Decoder& decoder, const v1::PrepareProgramRequest& definition,
                          const v1::RunProgramRequest* call);

}  // namespace gemmd::server
