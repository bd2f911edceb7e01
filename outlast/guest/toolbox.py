"""The programs that a model is told about, where they are installed."""

PROGRAMS = (
    *("git", "rg", "curl", "jq", "make", "cmake", "gcc", "clang", "sqlite3"),
    *("python3", "pip", "uv", "poetry", "node", "npm", "pnpm", "yarn", "bun", "deno"),
    *("cargo", "go", "java", "mvn", "gradle", "dotnet", "ruby", "php"),
)
