manifest_version: 1
id: note-taker
name: Note taker
description: Keeps notes.
instructions: |
  Write down what matters.
tools: [rag]
mcp_servers:
  files:
    command: files-server
    args: ["--read-only"]
models: [Qwen3.5-35B-A3B-GGUF]
conversation_starters: ["What did we decide?"]
hidden: false
