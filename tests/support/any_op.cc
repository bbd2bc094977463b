#include "tests/support/any_op.h"

namespace gemmd::test {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// The field of an Op or an OpResult that is set.
Message& KindOf(Message& holder) {
  const auto& reflection = *holder.GetReflection();
  const FieldDescriptor* field =
      reflection.GetOneofFieldDescriptor(holder, holder.GetDescriptor()->oneof_decl(0));
  if (field == nullptr) throw std::invalid_argument("the op has no kind");
  return *reflection.MutableMessage(&holder, field);
}

// The field of that name, or a new member of it.
template <typename T>
T& Field(Message& holder, std::string_view name) {
  const FieldDescriptor* field = holder.GetDescriptor()->FindFieldByName(name);
  if (field == nullptr)
    throw std::invalid_argument(absl::StrCat(holder.GetTypeName(), " has no ", name));
  const auto& reflection = *holder.GetReflection();
  return google::protobuf::DynamicCastMessage<T>(field->is_repeated()
                                                     ? *reflection.AddMessage(&holder, field)
                                                     : *reflection.MutableMessage(&holder, field));
}

// In the order of the fields' numbers.
void FindMatrices(Message& message, std::vector<v1::Matrix*>& found) {
  if (auto* matrix = google::protobuf::DynamicCastMessage<v1::Matrix>(&message))
    return found.push_back(matrix);
  const auto& reflection = *message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    if (field->message_type() == nullptr) continue;
    if (!field->is_repeated()) FindMatrices(*reflection.MutableMessage(&message, field), found);
    for (int i = 0; field->is_repeated() && i < reflection.FieldSize(message, field); ++i) {
      FindMatrices(*reflection.MutableRepeatedMessage(&message, field, i), found);
    }
  }
}

// What has the op's matrices: for a list of products, its first.
Message& HolderOf(v1::Op& op) {
  return op.has_gemm_array() ? *op.mutable_gemm_array()->mutable_problems(0) : KindOf(op);
}

}  // namespace

v1::Op MakeOp(std::string_view text,
              const std::vector<std::pair<std::string_view, v1::Matrix>>& operands) {
  auto op = Parse<v1::Op>(text);
  for (const auto& [name, matrix] : operands) Field<v1::Matrix>(HolderOf(op), name) = matrix;
  return op;
}

std::vector<v1::Matrix*> OperandsOf(v1::Op& op) {
  std::vector<v1::Matrix*> operands;
  FindMatrices(op, operands);
  return operands;
}

v1::Output& OutputOf(v1::Op& op) {
  return Field<v1::Output>(HolderOf(op), op.has_top_k() ? "scores" : "output");
}

v1::Matrix ResultOf(v1::OpResult result) {
  std::vector<v1::Matrix*> matrices;
  FindMatrices(result, matrices);
  return std::move(*matrices.at(0));
}

Storage OpTest::AnyStorage() {
  const auto either = [this] { return rng_() % 2 == 0; };
  if (rng_() % 4 == 0) return {.column_major = either()};
  constexpr Place kPlaces[] = {Place::kInline, Place::kBuffer, Place::kDescribed};
  const Place place = kPlaces[rng_() % 3];
  return {.place = place,
          .column_major = either(),
          .pad = Between(0, 2, rng_),
          .gap = Between(0, 1, rng_),
          .interleaved = rng_() % 4 == 0,
          .offset = Between(0, 3, rng_),
          .margin = place == Place::kDescribed ? Between(0, 2, rng_) : 0};
}

Dense OpTest::Result(const v1::Op& op) { return Read(server(), ResultOf(server().Run(op))); }

void OpTest::Expect(const v1::Op& op, const Expected& want, Storage storage) {
  ExpectAt(op, {server(), want.values.type, want.values.shape, storage}, /*typed=*/true, want);
}

void OpTest::ExpectByDefault(const v1::Op& op, const Expected& want, Storage storage) {
  ExpectAt(op, {server(), want.values.type, want.values.shape, storage}, /*typed=*/false, want);
}

void OpTest::ExpectInPlace(v1::Op op, const Dense& before, const Expected& want, Storage storage) {
  const Destination both(server(), before, storage);
  Field<v1::Matrix>(HolderOf(op), "input") = both.operand();
  ExpectAt(std::move(op), both, /*typed=*/true, want);
}

void OpTest::ExpectAt(v1::Op op, const Destination& destination, bool typed, const Expected& want) {
  OutputOf(op) = destination.output();
  if (!typed) OutputOf(op).clear_type();
  Case(Brief(op), [&] {
    const v1::Matrix reply = ResultOf(server().Run(op));
    ASSERT_EQ(Name(reply.type()), Name(want.values.type));
    EXPECT_TRUE(Right(Mismatch(destination.Fetch(reply), want)));
  });
}

}  // namespace gemmd::test
