#pragma once

// Marks what libckptd exports. Every other symbol is private.
#define CKPTD_API __attribute__((visibility("default")))
