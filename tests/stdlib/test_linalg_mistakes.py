"""Wrong shapes and mixed types are refused, in kernels and in Python, with a message that says which."""

import re

import numpy as np
import pytest
from expression_kernels import evaluate

import treadle as tr

MISTAKES = {
    "vec3() * vec3()": "cannot multiply vec3f by vec3f; use dot(), cross() or cw_mul()",
    "quat() * vec3()": "use quat_rotate()",
    "transform() * vec3()": "use transform_point() or transform_vector()",
    "transform() * quat()": "cannot multiply transformf by quatf",
    "mat22() * vec3()": "mat22f has 2 columns, but vec3f has 3 components",
    "vec3() @ mat22()": "vec3f has 3 components, but mat22f has 2 rows",
    "mat22() @ mat33()": "mat22f has 2 columns, but mat33f has 3 rows",
    "mat33() * vec3d()": "cannot combine mat33f and vec3d",
    "dot(vec2(), vec3())": "dot(): needs two values of one type, not vec2f and vec3f",
    "dot(vec4(), quat())": "dot(): needs two values of one type, not vec4f and quatf",
    "dot(vec3(), vec3d())": "dot() needs one scalar type, but `a` is vec3f and `b` is vec3d",
    "ddot(mat22(), mat33())": "ddot(): needs two values of one type",
    "cw_mul(vec2(), mat22())": "cw_mul(): needs two values of one type",
    "cw_div(vec2(), vec3())": "cw_div(): needs two values of one type",
    "outer(vec2(), vec2i())": "outer() needs one scalar type",
    "cross(vec2(), vec2())": "cross(): `a` must be vector(length=3, dtype=Scalar), not vec2f",
    "length(vec3i())": "length(): `a` must be vector(length=Any, dtype=Float) or quaternion",
    "norm_huber(vec3(), float64(1))": "norm_huber() needs one scalar type",
    "trace(mat33()[:2])": "trace(): needs a square matrix",
    "get_diag(mat33()[:2])": "get_diag(): needs a square matrix",
    "inverse(spatial_matrix())": "inverse(): needs a 2x2, 3x3 or 4x4 matrix, not spatial_matrixf",
    "inverse(spatial_matrixh())": "not spatial_matrixh",
    "determinant(mat33()[:2])": "determinant(): needs a 2x2, 3x3 or 4x4 matrix",
    "inverse(identity(2, int))": "inverse(): `a` must be matrix(shape=(Any, Any), dtype=Float)",
    "svd3(mat22())": "svd3(): `A` must be matrix(shape=(3, 3), dtype=Float), not mat22f",
    "svd3(mat33(), mat33())": "svd3(): needs all of `U`, `sigma` and `V`, or none",
    "svd2(mat22(), mat22(), vec3(), mat22())": "svd2(): `sigma` must be",
    "qr3(mat33(), mat33d(), mat33d())": "qr3() needs one scalar type",
    "eig3(mat33(), mat33())": "eig3(): needs both `Q` and `d`, or neither",
    "quat_to_axis_angle(quat(), vec3())": "needs both `axis` and `angle`, or neither",
    "quat_from_matrix(mat22())": "quat_from_matrix(): needs a 3x3 or 4x4 matrix, not mat22f",
    "quat_identity(dtype=int)": "a quaternion is made of floats, not of int32",
    "quat_rotate(vec4(), vec3())": "quat_rotate(): `quat` must be quaternion(dtype=Float), not vec4f",
    "quat_rotate(quatd(), vec3())": "quat_rotate() needs one scalar type",
    "transform_point(mat33(), vec3())": "transform_point(): `xform` must be",
    "transform_set_rotation(transform(), quatd())": "transform_set_rotation() needs one scalar type",
    "spatial_cross(vec3(), vec3())": "spatial_cross(): `a` must be vector(length=6, dtype=Float), not vec3f",
    "matrix(vec3(), quat(), vec3())": "transform_compose()",
}


@pytest.mark.parametrize("expression", MISTAKES)
def test_mistake(expression):
    message = re.escape(MISTAKES[expression])
    with pytest.raises(tr.CompileError, match=message) as caught:
        evaluate(tr.float32, {"x": np.zeros(1)}, {}, setup=expression)
    assert expression in str(caught.value)
    with pytest.raises(TypeError, match=message):
        eval(expression, dict(vars(tr)))
