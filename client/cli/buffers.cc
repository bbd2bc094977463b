// put, get, ls and rm.
#include <set>

#include <nlohmann/json.hpp>

#include "client/cli/arrays.h"
#include "client/cli/commands.h"
#include "client/cli/text.h"

namespace gemmd::cli {
namespace {

Json JsonOf(const Buffer& buffer) {
  Json json = {{"id", buffer.ref.id}, {"name", buffer.name}, {"bytes", buffer.bytes}};
  if (buffer.matrix) {
    json["type"] = NameOf(*buffer.matrix.type);
    json["shape"] = ShapeOf(buffer.matrix);
    json["quantized"] = buffer.matrix.scales != nullptr;
  }
  json["shared_memory"] = buffer.shared_memory;
  json["preloaded"] = buffer.preloaded;
  json["writable"] = buffer.writable;
  return json;
}

void PrintTable(const std::vector<Buffer>& buffers) {
  Table table = {{"NAME", "TYPE", "SHAPE", "SIZE", "ID"}};
  for (const Buffer& buffer : buffers) {
    const Matrix& matrix = buffer.matrix;
    table.push_back(
        {buffer.name.empty() ? "-" : buffer.name,
         matrix ? std::string(NameOf(*matrix.type)) + (matrix.scales ? "+scales" : "") : "-",
         matrix ? ShapeText(ShapeOf(matrix)) : "-", Size(buffer.bytes),
         buffer.preloaded ? "preloaded" : buffer.ref.id + (buffer.writable ? " (writable)" : "")});
  }
  Print(table);
}

}  // namespace

void Put(Session& session, const std::string& name, const std::string& file, bool writable) {
  const Matrix matrix = ReadFile(file).matrix;
  const Buffer buffer = session.client().Put(matrix, session.ShowingProgress("uploading"));
  const auto published =
      session.client().Publish({{buffer.ref, name, writable}}, session.call_options());
  if (session.json) return Print(JsonOf(published.front()));
  PrintTable(published);
}

void Get(Session& session, const std::string& name, const std::string& output) {
  Emit(session, LookUp(session, name), output);
}

void List(Session& session, const std::string& prefix) {
  const std::vector<Buffer> buffers = session.client().ListBuffers(prefix, session.call_options());
  if (!session.json) return PrintTable(buffers);
  Json list = Json::array();
  for (const Buffer& buffer : buffers) list.push_back(JsonOf(buffer));
  Print(list);
}

void Remove(Session& session, const std::vector<std::string>& names, bool by_id) {
  // All are looked up first, so that a mistyped name deletes nothing.
  std::set<std::string> ids;
  for (const std::string& name : names) {
    const BufferRef buffer = by_id ? BufferRef{.id = name} : BufferRef{.name = name};
    ids.insert(session.client().GetBuffer(buffer, session.call_options()).ref.id);
  }
  for (const std::string& id : ids) session.client().DeleteBuffer({id}, session.call_options());
  if (session.json) Print(Json{{"deleted", ids}});
}

}  // namespace gemmd::cli
