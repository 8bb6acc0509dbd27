nopad_add_layer(nopad_nested box_batch.cpp image_batch.cpp layout.cpp segments.cpp token_batch.cpp)
