manifest_version: 1
id: librarian
name: Librarian
description: Answers from the notes, and converts lengths.
instructions: Answer only from the notes.
tools:
  - rag
  - file_search
  - units/convert-length
conversation_starters:
  - How many days of holiday do I have?
