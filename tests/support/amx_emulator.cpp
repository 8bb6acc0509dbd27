#include "amx_emulator.h"

#include <ucontext.h>

#include <bit>
#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace nopad {
namespace {

constexpr int kTileCount = 8, kTileRows = 16, kRowBytes = 64;

struct TileConfig {
  uint8_t palette, reserved[15];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

thread_local TileConfig tile_config;
thread_local uint8_t tile_bytes[kTileCount][kTileRows][kRowBytes];

template <typename T>
T load_unaligned(const uint8_t* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

/// A decoded AMX instruction: a three-byte VEX prefix, an opcode, ModRM, SIB and displacement.
struct TileInstruction {
  enum Prefix : uint8_t { kNone, k66, kF3, kF2 };

  TileInstruction(const uint8_t* code, const greg_t* registers)
      : prefix(code[2] & 3),
        opcode(code[3]),
        reg(code[4] >> 3 & 7),
        rm(code[4] & 7),
        vvvv(~code[2] >> 3 & 15),
        end(code + 5) {
    if (code[0] != 0xC4 || (code[1] & 31) != 2) std::abort();
    constexpr int kRegisters[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                  REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                  REG_R12, REG_R13, REG_R14, REG_R15};
    const int mod = code[4] >> 6;
    has_memory_operand = mod != 3;
    if (!has_memory_operand) return;
    int base = rm;
    if (rm == 4) {
      const int sib = *end++, index = (sib >> 3 & 7) | (~code[1] >> 3 & 8);
      if (index != 4) stride = registers[kRegisters[index]] << (sib >> 6);
      base = sib & 7;
    }
    const bool is_rip_relative = mod == 0 && base == 5;
    int64_t displacement = 0;
    if (mod == 1) {
      // NOLINTNEXTLINE(bugprone-signed-char-misuse): an 8-bit displacement is sign-extended
      displacement = load_unaligned<int8_t>(end);
      end += 1;
    } else if (mod == 2 || is_rip_relative) {
      displacement = load_unaligned<int32_t>(end);
      end += 4;
    }
    const greg_t base_value = registers[kRegisters[base | (~code[1] >> 2 & 8)]];
    address = is_rip_relative ? const_cast<uint8_t*>(end) : std::bit_cast<uint8_t*>(base_value);
    address += displacement;
  }

  bool matches(Prefix expected_prefix, int expected_opcode) const {
    return prefix == expected_prefix && opcode == expected_opcode;
  }

  int prefix, opcode;
  int reg, rm, vvvv;   // the tile operands in ModRM.reg, ModRM.r/m and VEX.vvvv
  const uint8_t* end;  // the address of the next instruction
  bool has_memory_operand = false;
  uint8_t* address = nullptr;
  int64_t stride = 0;
};

/// `dot(lhs, rhs)` returns the dot product of two four-byte words.
template <typename Acc, typename Dot>
void multiply_tiles(const TileInstruction& instruction, Dot dot) {
  const auto& [palette, reserved, row_bytes, rows] = tile_config;
  const int acc = instruction.reg, lhs = instruction.rm, rhs = instruction.vvvv;
  if (rows[acc] != rows[lhs] || row_bytes[lhs] != 4 * rows[rhs] ||
      row_bytes[acc] != row_bytes[rhs] || acc == lhs || acc == rhs || lhs == rhs) {
    std::abort();
  }
  for (int row = 0; row < rows[acc]; ++row) {
    for (int column = 0; column < row_bytes[acc]; column += 4) {
      Acc sum = load_unaligned<Acc>(tile_bytes[acc][row] + column);
      for (int64_t k = 0; k < rows[rhs]; ++k)
        sum += dot(tile_bytes[lhs][row] + 4 * k, tile_bytes[rhs][k] + column);
      std::memcpy(tile_bytes[acc][row] + column, &sum, sizeof sum);
    }
  }
}

float dot_bfloat16(const uint8_t* lhs, const uint8_t* rhs) {
  const auto load_bfloat16 = [](const uint8_t* bytes) {
    return std::bit_cast<float>(uint32_t{load_unaligned<uint16_t>(bytes)} << 16);
  };
  return load_bfloat16(lhs) * load_bfloat16(rhs) + load_bfloat16(lhs + 2) * load_bfloat16(rhs + 2);
}

int32_t dot_uint8_int8(const uint8_t* lhs, const uint8_t* rhs) {
  int32_t sum = 0;
  for (int i = 0; i < 4; ++i) sum += lhs[i] * static_cast<int8_t>(rhs[i]);
  return sum;
}

void execute_instruction(const TileInstruction& instruction) {
  using enum TileInstruction::Prefix;
  if (instruction.matches(kNone, 0x49)) {  // ldtilecfg, or tilerelease
    tile_config = instruction.has_memory_operand ? load_unaligned<TileConfig>(instruction.address)
                                                 : TileConfig{};
    std::memset(tile_bytes, 0, sizeof tile_bytes);
    return;
  }
  if (tile_config.palette != 1) std::abort();
  auto& tile = tile_bytes[instruction.reg];
  const int rows = tile_config.rows[instruction.reg],
            row_bytes = tile_config.row_bytes[instruction.reg];
  if (instruction.matches(kF2, 0x49)) {  // tilezero
    std::memset(tile, 0, sizeof tile);
  } else if (instruction.matches(kF2, 0x4B) ||
             instruction.matches(k66, 0x4B)) {  // tileloadd, tileloaddt1
    for (int y = 0; y < rows; ++y)
      std::memcpy(tile[y], instruction.address + y * instruction.stride, row_bytes);
  } else if (instruction.matches(kF3, 0x4B)) {  // tilestored
    for (int y = 0; y < rows; ++y)
      std::memcpy(instruction.address + y * instruction.stride, tile[y], row_bytes);
  } else if (instruction.matches(kF3, 0x5C)) {  // tdpbf16ps
    multiply_tiles<float>(instruction, dot_bfloat16);
  } else if (instruction.matches(k66, 0x5E)) {  // tdpbusd
    multiply_tiles<int32_t>(instruction, dot_uint8_int8);
  } else {
    std::abort();
  }
}

void handle_illegal_instruction(int /*signal*/, siginfo_t* /*info*/, void* context) {
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const TileInstruction instruction(std::bit_cast<const uint8_t*>(registers[REG_RIP]), registers);
  execute_instruction(instruction);
  registers[REG_RIP] = std::bit_cast<greg_t>(instruction.end);
}

}  // namespace

AmxEmulator::AmxEmulator() {
  struct sigaction action{};
  action.sa_sigaction = handle_illegal_instruction;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, &previous_action_);
}

AmxEmulator::~AmxEmulator() { sigaction(SIGILL, &previous_action_, nullptr); }

}  // namespace nopad
