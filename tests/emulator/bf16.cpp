// Gives a CPU with AVX-512 the instructions of AVX512-BF16 and AMX that the kernels use, for a process that preloads it.
//
// Each of them traps, and is carried out here as Intel's manual describes it. `cpuid` is made to trap too, and reports them.

#include <Zydis/Zydis.h>
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <sys/syscall.h>
#include <ucontext.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

using Words = std::array<uint32_t, 16>;

static thread_local Words tiles[8][16];
static thread_local bool has_tiles;
// Where each component of the extended state lies in a signal's frame, and its bytes.
static unsigned offsets[8] = {0, 160}, lengths[8] = {0, 256};

static void require(bool holds, const char* what) {
    if (holds) return;
    fprintf(stderr, "the emulator of bf16 needs %s\n", what);
    abort();
}

// Linux would refuse the permission to use tiles.
long system_call(long number, long a, long b, long c, long d, long e, long f) asm("syscall");
long system_call(long number, long a, long b, long c, long d, long e, long f) {
    if (number == SYS_arch_prctl && a == ARCH_REQ_XCOMP_PERM) return 0;
    register long r10 asm("r10") = d, r8 asm("r8") = e, r9 asm("r9") = f;
    asm volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9) : "rcx", "r11", "memory");
    if (number < 0 && number > -4096) return errno = -number, -1;
    return number;
}

static bool trap_cpuid(bool traps) { return system_call(SYS_arch_prctl, ARCH_SET_CPUID, !traps, 0, 0, 0, 0) == 0; }

static float real(uint32_t bits) { return __builtin_bit_cast(float, bits & 0x7f800000 ? bits : bits & 0x80000000); }

static uint32_t dot(uint32_t sum, uint32_t a, uint32_t b) {
    float high = __builtin_fmaf(real(a & 0xffff0000), real(b & 0xffff0000), real(sum));
    return __builtin_bit_cast(uint32_t, __builtin_fmaf(real(a << 16), real(b << 16), high));
}

static uint32_t narrow(uint32_t bits) {
    if ((bits & 0x7fffffff) > 0x7f800000) return bits >> 16 | 0x40;
    bits = __builtin_bit_cast(uint32_t, real(bits));
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

struct Trap {
    mcontext_t& state;
    ZydisDecodedInstruction instruction = {};
    ZydisDecodedOperand operands[ZYDIS_MAX_OPERAND_COUNT] = {};

    int64_t general(ZydisRegister name) {
        static const int places[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                     REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
        if (name == ZYDIS_REGISTER_RIP) return state.gregs[REG_RIP] + instruction.length;
        return name == ZYDIS_REGISTER_NONE ? 0 : state.gregs[places[ZydisRegisterGetId(name)]];
    }

    // For a tile, the index is the distance between rows.
    char* address(int operand, int row = 1) {
        auto& memory = operands[operand].mem;
        return (char*)general(memory.base) + memory.disp.value + general(memory.index) * memory.scale * row;
    }

    int number(int operand) { return ZydisRegisterGetId(operands[operand].reg.value); }

    // One that is all zeros may not have been saved.
    char* component(int which) {
        char* frame = (char*)state.fpregs;
        auto& saved = *(uint64_t*)(frame + 512);
        if (!(saved >> which & 1)) memset(frame + offsets[which], 0, lengths[which]);
        saved |= 1 << which;
        return frame + offsets[which];
    }

    uint32_t& lane(int vector, int at) {
        if (vector >= 16) return ((uint32_t*)component(7))[(vector - 16) * 16 + at];
        if (at >= 8) return ((uint32_t*)component(6))[vector * 8 + at - 8];
        return ((uint32_t*)component(at < 4 ? 1 : 2))[vector * 4 + at % 4];
    }

    Words read(int operand) {
        Words words;
        for (int at = 0; at < 16; at++) {
            bool is_register = operands[operand].type == ZYDIS_OPERAND_TYPE_REGISTER;
            int from = operands[operand].size == 32 ? 0 : at;
            memcpy(&words[at], is_register ? (char*)&lane(number(operand), at) : address(operand) + 4 * from, 4);
        }
        return words;
    }

    void write(const Words& words) {
        require(instruction.avx.vector_length == 512 && number(1) == 0, "whole vectors with no mask");
        for (int at = 0; at < 16; at++) lane(number(0), at) = words[at];
    }

    Words* tile(int operand) {
        require(has_tiles, "the tiles configured");
        return tiles[number(operand)];
    }

    void identify() {
        greg_t* r = state.gregs;
        unsigned leaf = r[REG_RAX], part = r[REG_RCX], a, b, c, d;
        trap_cpuid(false);
        __cpuid_count(leaf, part, a, b, c, d);
        trap_cpuid(true);
        if (leaf == 7 && part == 0) a += a == 0, d |= 1 << 22 | 1 << 24;
        if (leaf == 7 && part == 1) a |= 1 << 5;
        r[REG_RAX] = a, r[REG_RBX] = b, r[REG_RCX] = c, r[REG_RDX] = d;
    }

    void configure() {
        char full[64] = {1};
        for (int at = 0; at < 8; at++) full[16 + 2 * at] = 64, full[48 + at] = 16;
        require(memcmp(address(0), full, 64) == 0, "eight tiles of full size");
        memset(tiles, 0, sizeof tiles);
        has_tiles = true;
    }

    bool carry_out() {
        switch (instruction.mnemonic) {
        case ZYDIS_MNEMONIC_CPUID: identify(); break;
        case ZYDIS_MNEMONIC_LDTILECFG: configure(); break;
        case ZYDIS_MNEMONIC_TILERELEASE: has_tiles = false; break;
        case ZYDIS_MNEMONIC_TILEZERO: memset(tile(0), 0, sizeof tiles[0]); break;
        case ZYDIS_MNEMONIC_TILELOADD:
        case ZYDIS_MNEMONIC_TILELOADDT1:
            for (int row = 0; row < 16; row++) memcpy(tile(0) + row, address(1, row), 64);
            break;
        case ZYDIS_MNEMONIC_TILESTORED:
            for (int row = 0; row < 16; row++) memcpy(address(0, row), tile(1) + row, 64);
            break;
        case ZYDIS_MNEMONIC_TDPBF16PS: {
            Words *c = tile(0), *a = tile(1), *b = tile(2);
            for (int row = 0; row < 16; row++)
                for (int k = 0; k < 16; k++)
                    for (int col = 0; col < 16; col++) c[row][col] = dot(c[row][col], a[row][k], b[k][col]);
            break;
        }
        case ZYDIS_MNEMONIC_VDPBF16PS: {
            Words sums = read(0), a = read(2), b = read(3);
            for (int at = 0; at < 16; at++) sums[at] = dot(sums[at], a[at], b[at]);
            write(sums);
            break;
        }
        case ZYDIS_MNEMONIC_VCVTNEPS2BF16: {
            Words wide = read(2), halves = {};
            for (int at = 0; at < 16; at++) halves[at / 2] |= narrow(wide[at]) << at % 2 * 16;
            write(halves);
            break;
        }
        default: return false;
        }
        return true;
    }
};

static void on_trap(int number, siginfo_t*, void* context) {
    Trap trap{((ucontext_t*)context)->uc_mcontext};
    greg_t& next = trap.state.gregs[REG_RIP];
    ZydisDecoder decoder;
    ZydisDecoderInit(&decoder, ZYDIS_MACHINE_MODE_LONG_64, ZYDIS_STACK_WIDTH_64);
    ZydisDecoderDecodeFull(&decoder, (void*)next, ZYDIS_MAX_INSTRUCTION_LENGTH, &trap.instruction, trap.operands);
    if (trap.carry_out()) next += trap.instruction.length;
    else signal(number, SIG_DFL);
}

__attribute__((constructor)) static void install() {
    unsigned unused;
    for (int which : {2, 6, 7}) __cpuid_count(13, which, lengths[which], offsets[which], unused, unused);
    struct sigaction action = {};
    action.sa_sigaction = on_trap;
    action.sa_flags = SA_SIGINFO;
    for (int number : {SIGILL, SIGSEGV}) sigaction(number, &action, nullptr);
    require(__builtin_cpu_supports("avx512f") && trap_cpuid(true), "AVX-512, and `cpuid_fault` among the CPU's flags");
}
