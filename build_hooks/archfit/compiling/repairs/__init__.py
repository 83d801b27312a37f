"""Makes old sources compile against a newer torch, CUDA or C++ library, without editing them."""
