// Flattens messages in Thrift's compact protocol into tables of int64, as a program of instructions directs.
//
//   struct := (header value)* 0      header := (id - last id) << 4 | type, or type and then the id as a zigzag varint
//   list   := count << 4 | type, or 0xF0 | type and then the count as a varint; and then the values
//   binary := varint length, bytes   integers are zigzag varints; a struct's boolean is its type, a list's is a byte
//
// Every read is checked against the message's end. thrift.py writes the program, and says what the instructions store.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <future>
#include <thread>
#include <vector>

namespace thrift {

enum Opcode { SKIP, INTEGER, BINARY, RAW, UNION, BITS, STRUCT, LIST, CHAIN };

constexpr int FIELD_IDS = 32;  // a struct's instructions are this many, one for each field id; higher ids are skipped
constexpr int MAX_DEPTH = 32;  // of what is skipped; Parquet's structures nest 8 deep
constexpr int CELLS_PER_BYTE = 4;  // real metadata needs under 2; a list of empty structs must not fill the memory
constexpr int64_t BYTES_PER_THREAD = 256 << 10;  // a few times what starting a thread costs
constexpr int64_t MAX_THREADS = 4;  // the I/O threads may be at work meanwhile, on three in four of the cores

struct Instruction {
  int32_t opcode, column, child, table;
};

using Cells = std::vector<int64_t>;

struct Program {
  const Instruction* instructions;  // the first reads a message into a row of the first table
  std::vector<Cells> blanks;  // for each table, a row in which nothing is present
};

// What one thread made of consecutive messages.
struct Part {
  std::vector<Cells> tables;
  int64_t failed = -1;  // the message at which it stopped
  const char* reason = nullptr;
};

class Reader {
 public:
  struct Malformed {
    const char* reason;
  };

  Reader(const Program& program, const uint8_t* data, Part& part) : program(program), data(data), part(part) {}

  void message(int64_t start, int64_t size) {
    at = data + start;
    end = at + size;
    cells_left = CELLS_PER_BYTE * size + int64_t(program.blanks[0].size());
    const Instruction& root = program.instructions[0];
    root.opcode == CHAIN ? chain(root, add_row(0)) : value(root, T_STRUCT, add_row(0));
  }

 private:
  enum Type { T_TRUE = 1, T_FALSE, T_BYTE, T_I16, T_I32, T_I64, T_DOUBLE, T_BINARY, T_LIST, T_SET, T_MAP, T_STRUCT, T_UUID };

  const Program& program;
  const uint8_t *data, *at, *end;
  Part& part;
  int64_t cells_left, chained = 0;

  [[noreturn]] static void fail(const char* reason) { throw Malformed{reason}; }
  static bool is_varint(int type) { return type >= T_I16 && type <= T_I64; }

  uint8_t byte() {
    if (at == end) fail("it ends early");
    return *at++;
  }

  void advance(uint64_t count) {
    if (count > uint64_t(end - at)) fail("it ends early");
    at += count;
  }

  uint64_t varint() {
    uint64_t result = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      uint8_t next = byte();
      result |= uint64_t(next & 127) << shift;
      if (next < 128) return result;
    }
    fail("a number is too long");
  }

  int64_t integer() {
    uint64_t zigzag = varint();
    return int64_t(zigzag >> 1) ^ -int64_t(zigzag & 1);
  }

  // Calls each(id, type) at the value of every field of a struct.
  template <class Each>
  void fields(Each each) {
    uint16_t id = 0;
    while (uint8_t header = byte()) {
      id = header >> 4 ? id + (header >> 4) : integer();
      each(id, header & 15);
    }
  }

  static int item_type(int type) { return type == T_TRUE || type == T_FALSE ? T_BYTE : type; }

  // Calls each(type) at every value of a list. A value takes at least a byte, so a false count ends at the end.
  template <class Each>
  void items(Each each) {
    uint8_t header = byte();
    for (uint64_t count = header >> 4 == 15 ? varint() : header >> 4; count; count--) each(item_type(header & 15));
  }

  __attribute__((always_inline)) void skip(int type, int depth = 0) {
    if (is_varint(type)) {
      while (byte() & 128) {}
    } else if (type == T_BINARY) {
      advance(varint());
    } else if (type != T_TRUE && type != T_FALSE) {
      skip_other(type, depth + 1);
    }
  }

  void skip_other(int type, int depth) {
    if (depth > MAX_DEPTH) fail("it nests too deeply");
    switch (type) {
      case T_STRUCT: return fields([&](int, int field) { skip(field, depth); });
      case T_LIST:
      case T_SET: return items([&](int item) { skip(item, depth); });
      case T_BYTE: return advance(1);
      case T_DOUBLE: return advance(8);
      case T_UUID: return advance(16);
      case T_MAP:
        if (uint64_t count = varint())
          for (uint8_t types = byte(); count; count--) skip(item_type(types >> 4), depth), skip(item_type(types & 15), depth);
        return;
      default: fail("a value has an unknown type");
    }
  }

  int64_t* add_row(int table) {
    const Cells& blank = program.blanks[table];
    if ((cells_left -= blank.size()) < 0) fail("it lists empty entries");
    Cells& cells = part.tables[table];
    cells.insert(cells.end(), blank.begin(), blank.end());
    return &cells[cells.size() - blank.size()];
  }

  // Reads structs that are each followed by as many bytes as their `column` says, and stops at an incomplete one.
  void chain(const Instruction& instruction, int64_t* count) {
    try {
      while (at < end) {
        int64_t* row = add_row(instruction.table);
        value(program.instructions[instruction.child], T_STRUCT, row);
        if (row[instruction.column] < 0) break;
        ++*count;
        advance(row[instruction.column]);
      }
    } catch (Malformed) {
    }
    chained += *count;
    part.tables[instruction.table].resize(chained * program.blanks[instruction.table].size());
  }

  // As in Thrift's own readers, a value of an unexpected type is skipped.
  __attribute__((always_inline)) void value(const Instruction& instruction, int type, int64_t* row) {
    if (instruction.opcode == SKIP) skip(type);
    else if (instruction.opcode == INTEGER && is_varint(type)) row[instruction.column] = integer();
    else other_value(instruction, type, row);
  }

  void other_value(const Instruction& instruction, int type, int64_t* row) {
    int64_t* cell = row + instruction.column;
    const Instruction* inner = program.instructions + instruction.child;
    if (instruction.opcode == STRUCT && type == T_STRUCT) {
      fields([&](int id, int field) { id < FIELD_IDS ? value(inner[id], field, row) : skip(field); });
    } else if (instruction.opcode == RAW) {
      cell[0] = at - data;
      value(*inner, type, row);
      cell[1] = at - data - cell[0];
    } else if (instruction.opcode == LIST && type == T_LIST) {
      items([&](int item) { ++*cell, value(*inner, item, add_row(instruction.table)); });
    } else if (instruction.opcode == BINARY && type == T_BINARY) {
      cell[1] = varint();
      cell[0] = at - data;
      advance(cell[1]);
    } else if (instruction.opcode == INTEGER && type >= T_TRUE && type <= T_BYTE) {
      *cell = type == T_BYTE ? int8_t(byte()) : type == T_TRUE;
    } else if (instruction.opcode == UNION && type == T_STRUCT) {
      fields([&](int id, int field) { *cell = id, skip(field); });
    } else if (instruction.opcode == BITS && type == T_LIST) {
      *cell = 0;
      items([&](int item) { is_varint(item) ? void(*cell |= int64_t(1) << std::min<uint64_t>(integer(), 62)) : skip(item); });
    } else {
      skip(type);
    }
  }
};

// The caller has checked that every message lies within `data`.
inline std::vector<Part> flatten(const Program& program, const uint8_t* data, const int64_t* starts,
                                 const int64_t* sizes, int64_t count) {
  auto read = [&](int64_t first, int64_t stop) {
    Part part{std::vector<Cells>(program.blanks.size())};
    Reader reader(program, data, part);
    try {
      for (; first < stop; first++) reader.message(starts[first], sizes[first]);
    } catch (Reader::Malformed malformed) {
      part.failed = first;
      part.reason = malformed.reason;
    }
    return part;
  };
  static const int64_t cores = std::max(std::thread::hardware_concurrency(), 1u);
  int64_t total = 0;
  for (int64_t i = 0; i < count; i++) total += sizes[i];
  int64_t share = std::max(BYTES_PER_THREAD, total / std::min(cores, MAX_THREADS)), first = 0, taken = 0;
  std::vector<std::future<Part>> others;
  for (int64_t i = 0; i + 1 < count; i++) {
    if ((taken += sizes[i]) < share) continue;
    others.push_back(std::async(read, first, i + 1));
    first = i + 1;
    taken = 0;
  }
  Part last = read(first, count);
  std::vector<Part> parts;
  for (auto& other : others) parts.push_back(other.get());
  parts.push_back(std::move(last));
  return parts;
}

}  // namespace thrift
