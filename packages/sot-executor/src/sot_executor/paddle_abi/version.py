"""The one test of Paddle's version. The package's requirements admit 3.2 and 3.3."""

import paddle

PADDLE_3_2 = paddle.version.full_version.startswith("3.2.")
