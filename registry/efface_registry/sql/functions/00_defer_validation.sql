-- Functions may refer to later ones, so their bodies are validated at the end.
SET LOCAL check_function_bodies = off;
