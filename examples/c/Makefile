# PKG_CONFIG_PATH=WHERE_CKPTD_IS_INSTALLED/lib/pkgconfig make
CFLAGS += $(shell pkg-config --cflags ckptd)
LDLIBS += $(shell pkg-config --libs ckptd) -Wl,-rpath,$(shell pkg-config --variable=libdir ckptd)

trainer: trainer.c
