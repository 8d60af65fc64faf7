// Rewrites what g++ cannot read in a kernel's source, compiles it, and caches the object on disk.

#include "compile.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <vector>

asm(R"(
    .pushsection .rodata
    stand_in_prelude:
    .incbin "kernel_abi.h"
    .incbin "nvrtc/builtins.h"
    .byte 0
    .popsection
)");
extern "C" __attribute__((visibility("hidden"))) const char stand_in_prelude[];

namespace stand_in {
namespace {

// The sanitizers are here for the calls that they insert. driver/access.cpp answers those.
// -O1 compiles as fast as -O0 and runs as fast as -O2. Loads stay in their loops, since one
// that was hoisted past its condition could look like a race.
const std::vector<std::string> FLAGS = {
    "-std=c++17", "-O1", "-march=x86-64-v3", "-ffp-contract=off", "-fno-strict-aliasing",
    "-fno-math-errno", "-fno-exceptions", "-fno-rtti", "-fno-asynchronous-unwind-tables",
    "-fno-gnu-unique", "-fno-plt", "-fvisibility=hidden", "-fPIC", "-nostdinc", "-w",
    "-fsanitize=thread,alignment,integer-divide-by-zero", "-fno-sanitize-recover=all",
    "--param=tsan-instrument-func-entry-exit=0", "-fno-tree-loop-im", "-pipe", "-shared",
    "-nostdlib",
};

void replace_all(std::string& text, const std::string& from, const std::string& to) {
    for (size_t at = 0; (at = text.find(from, at)) != text.npos; at += to.size())
        text.replace(at, from.size(), to);
}

// FNV-1a, of 128 bits.
std::string hash(const std::string& text) {
    using Wide = unsigned __int128;
    Wide state = Wide(0x6c62272e07bb0142) << 64 | 0x62b821756295c58d;
    for (unsigned char byte : text) state = (state ^ byte) * (Wide(1) << 88 | 0x13b);
    char digits[33];
    snprintf(digits, sizeof digits, "%016lx%016lx", uint64_t(state >> 64), uint64_t(state));
    return digits;
}

// A file of this thread's own, removed unless it is published.
struct Draft {
    std::string path;

    explicit Draft(const std::string& stem, const std::string& content = "")
        : path(stem + ".draft-" + std::to_string(gettid())) {
        if (!(std::ofstream(path) << content << std::flush))
            throw std::runtime_error("stand-in: cannot write " + path);
    }
    ~Draft() { unlink(path.c_str()); }
    void publish(const std::string& name) { std::filesystem::rename(path, name); }
};

void run_compiler(const std::string& input, const std::string& output, const std::string& log) {
    std::vector<const char*> command = {COMPILER};
    for (auto& flag : FLAGS) command.push_back(flag.c_str());
    command.insert(command.end(), {"-xc++", input.c_str(), "-xnone", "-Wl,--no-as-needed",
                                   DRIVER_LIBRARY, "-o", output.c_str(), nullptr});
    const char* environment[] = {"PATH=/usr/local/bin:/usr/bin:/bin", nullptr};

    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_addopen(&files, STDERR_FILENO, log.c_str(), O_WRONLY, 0);
    posix_spawn_file_actions_adddup2(&files, STDERR_FILENO, STDOUT_FILENO);
    pid_t child;
    int error = posix_spawn(&child, COMPILER, &files, nullptr, const_cast<char**>(command.data()),
                            const_cast<char**>(environment));
    posix_spawn_file_actions_destroy(&files);
    if (error) throw std::runtime_error("stand-in: " COMPILER ": " + std::string(strerror(error)));

    int status = -1;
    while (waitpid(child, &status, 0) < 0 && errno == EINTR) {}
    if (status == 0) return;
    std::ostringstream message;
    message << "stand-in: the kernel does not compile\n" << std::ifstream(log).rdbuf();
    throw std::runtime_error(message.str());
}

}  // namespace

Translation translate(const std::string& source) {
    std::string text = source;
    replace_all(text, R"(asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));)",
                "value = stand_in::widen_f16(bits);");
    replace_all(text, R"(asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));)",
                "bits = stand_in::narrow_f16(value);");
    replace_all(text, "static __shared__", "__shared__");

    const std::string opening = R"(extern "C" __global__ void __launch_bounds__(THREADS)";
    const std::string parameter = "(const __grid_constant__ Arguments p)";
    size_t start = text.find(opening);
    size_t end = text.find(parameter, start);
    if (end == text.npos)
        throw std::runtime_error("stand-in: no entry point `" + opening + ") NAME" + parameter + "`");
    // The bounds may go on to a count of blocks, which means nothing here.
    size_t name_start = text.find(") ", start) + 2;
    std::string name = text.substr(name_start, end - name_start);
    text.replace(start, end + parameter.size() - start,
                 "static void " + name + "(const Arguments& p)");
    return {name, text};
}

std::string compile(const std::string& source, const Translation& translation) {
    const char* variable = getenv("STAND_IN_CACHE");
    if (!variable) throw std::runtime_error("stand-in: STAND_IN_CACHE is not set");
    auto folder = std::filesystem::absolute(variable);

    std::string prelude = std::string(stand_in_prelude) + "#pragma GCC poison asm __asm __asm__\n";
    std::string epilogue =
        "\nextern \"C\" __attribute__((visibility(\"default\"))) const stand_in::Kernel "
        "stand_in_kernel = {\"" + translation.kernel_name + "\", __FILE__, [](const void* p) { ::" +
        translation.kernel_name + "(*(const Arguments*)p); }, sizeof(Arguments), THREADS};\n";
    std::string key = prelude + translation.text + epilogue;
    for (auto& flag : FLAGS) key += flag;
    std::string stem = folder / hash(key);
    std::string object = stem + ".so";
    if (std::filesystem::exists(object)) {
        // Its time shows a test which sources a run has used.
        std::filesystem::last_write_time(stem + ".cu", std::filesystem::file_time_type::clock::now());
        return object;
    }

    std::filesystem::create_directories(folder);
    Draft(stem + ".cu", source).publish(stem + ".cu");
    Draft input(stem + ".cpp",
                prelude + "#line 1 \"" + stem + ".cu\"\n" + translation.text + epilogue);
    Draft output(object), log(stem + ".log");
    run_compiler(input.path, output.path, log.path);
    output.publish(object);
    return object;
}

}  // namespace stand_in
