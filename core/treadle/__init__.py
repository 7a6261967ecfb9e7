"""Python kernels, compiled to SIMD on all cores, that run on any framework's tensors."""

import builtins as _builtins
import importlib as _importlib
import inspect as _inspect
import logging as _logging
import typing as _typing

from treadle import config as config
from treadle import interop as interop
from treadle import types as types
from treadle.compiler.cache import clear_kernel_cache as clear_kernel_cache
from treadle.compiler.inspection import dump as dump
from treadle.compiler.snippets.function import func_native as func_native
from treadle.errors import CompileError as CompileError
from treadle.errors import GradientError as GradientError
from treadle.errors import HandleError as HandleError
from treadle.errors import PluginError as PluginError
from treadle.frontend.function import Function as Function
from treadle.frontend.function import func as func
from treadle.frontend.gradients import func_grad as func_grad
from treadle.frontend.gradients import func_replay as func_replay
from treadle.frontend.kernel import Kernel as Kernel
from treadle.frontend.kernel import kernel as kernel
from treadle.frontend.kernel import overload as overload
from treadle.frontend.library import adjoint as adjoint
from treadle.frontend.library import unsupported_feature as _unsupported_feature
from treadle.frontend.module import Module as Module
from treadle.frontend.module import get_module as get_module
from treadle.frontend.module import get_module_options as get_module_options
from treadle.frontend.module import set_module_options as set_module_options
from treadle.geometry.bvh import Bvh as Bvh
from treadle.geometry.contacts import closest_point_edge_edge as closest_point_edge_edge
from treadle.geometry.contacts import intersect_tri_tri as intersect_tri_tri
from treadle.geometry.grid_queries import HashGridQuery as HashGridQuery
from treadle.geometry.grid_queries import hash_grid_point_id as hash_grid_point_id
from treadle.geometry.grid_queries import hash_grid_query as hash_grid_query
from treadle.geometry.grid_queries import hash_grid_query_next as hash_grid_query_next
from treadle.geometry.hash_grid import HashGrid as HashGrid
from treadle.geometry.mesh import Mesh as Mesh
from treadle.geometry.mesh_access import mesh_eval_face_normal as mesh_eval_face_normal
from treadle.geometry.mesh_access import mesh_eval_position as mesh_eval_position
from treadle.geometry.mesh_access import mesh_eval_velocity as mesh_eval_velocity
from treadle.geometry.mesh_access import mesh_get as mesh_get
from treadle.geometry.mesh_access import mesh_get_group_root as mesh_get_group_root
from treadle.geometry.mesh_access import mesh_get_index as mesh_get_index
from treadle.geometry.mesh_access import mesh_get_point as mesh_get_point
from treadle.geometry.mesh_access import mesh_get_velocity as mesh_get_velocity
from treadle.geometry.mesh_queries import MeshQueryPoint as MeshQueryPoint
from treadle.geometry.mesh_queries import MeshQueryRay as MeshQueryRay
from treadle.geometry.mesh_queries import mesh_query_furthest_point_no_sign as mesh_query_furthest_point_no_sign
from treadle.geometry.mesh_queries import mesh_query_point as mesh_query_point
from treadle.geometry.mesh_queries import mesh_query_point_no_sign as mesh_query_point_no_sign
from treadle.geometry.mesh_queries import mesh_query_point_sign_normal as mesh_query_point_sign_normal
from treadle.geometry.mesh_queries import mesh_query_point_sign_parity as mesh_query_point_sign_parity
from treadle.geometry.mesh_queries import mesh_query_point_sign_winding_number as mesh_query_point_sign_winding_number
from treadle.geometry.mesh_queries import mesh_query_ray as mesh_query_ray
from treadle.geometry.mesh_queries import mesh_query_ray_anyhit as mesh_query_ray_anyhit
from treadle.geometry.mesh_queries import mesh_query_ray_count_intersections as mesh_query_ray_count_intersections
from treadle.geometry.overlap_queries import BvhQuery as BvhQuery
from treadle.geometry.overlap_queries import MeshQuery as MeshQuery
from treadle.geometry.overlap_queries import MeshQueryAABB as MeshQueryAABB
from treadle.geometry.overlap_queries import bvh_get_group_root as bvh_get_group_root
from treadle.geometry.overlap_queries import bvh_query_aabb as bvh_query_aabb
from treadle.geometry.overlap_queries import bvh_query_capsule as bvh_query_capsule
from treadle.geometry.overlap_queries import bvh_query_next as bvh_query_next
from treadle.geometry.overlap_queries import bvh_query_ray as bvh_query_ray
from treadle.geometry.overlap_queries import bvh_query_sphere as bvh_query_sphere
from treadle.geometry.overlap_queries import mesh_query_aabb as mesh_query_aabb
from treadle.geometry.overlap_queries import mesh_query_aabb_next as mesh_query_aabb_next
from treadle.geometry.overlap_queries import mesh_query_next as mesh_query_next
from treadle.geometry.overlap_queries import mesh_query_sphere as mesh_query_sphere
from treadle.geometry.volume import Volume as Volume
from treadle.geometry.volume_queries import volume_index_to_world as volume_index_to_world
from treadle.geometry.volume_queries import volume_index_to_world_dir as volume_index_to_world_dir
from treadle.geometry.volume_queries import volume_lookup as volume_lookup
from treadle.geometry.volume_queries import volume_lookup_f as volume_lookup_f
from treadle.geometry.volume_queries import volume_lookup_i as volume_lookup_i
from treadle.geometry.volume_queries import volume_lookup_index as volume_lookup_index
from treadle.geometry.volume_queries import volume_lookup_v as volume_lookup_v
from treadle.geometry.volume_queries import volume_sample as volume_sample
from treadle.geometry.volume_queries import volume_sample_f as volume_sample_f
from treadle.geometry.volume_queries import volume_sample_grad as volume_sample_grad
from treadle.geometry.volume_queries import volume_sample_grad_f as volume_sample_grad_f
from treadle.geometry.volume_queries import volume_sample_grad_index as volume_sample_grad_index
from treadle.geometry.volume_queries import volume_sample_i as volume_sample_i
from treadle.geometry.volume_queries import volume_sample_index as volume_sample_index
from treadle.geometry.volume_queries import volume_sample_v as volume_sample_v
from treadle.geometry.volume_queries import volume_store as volume_store
from treadle.geometry.volume_queries import volume_store_f as volume_store_f
from treadle.geometry.volume_queries import volume_store_i as volume_store_i
from treadle.geometry.volume_queries import volume_store_v as volume_store_v
from treadle.geometry.volume_queries import volume_voxel_count as volume_voxel_count
from treadle.geometry.volume_queries import volume_world_to_index as volume_world_to_index
from treadle.geometry.volume_queries import volume_world_to_index_dir as volume_world_to_index_dir
from treadle.interop import discovery as _discovery
from treadle.interop.ops.op import op as op
from treadle.runtime import host_calls as _host_calls
from treadle.runtime.array import array as array
from treadle.runtime.command import Launch as Launch
from treadle.runtime.copying import copy as copy
from treadle.runtime.creation import clone as clone
from treadle.runtime.creation import empty as empty
from treadle.runtime.creation import empty_like as empty_like
from treadle.runtime.creation import from_numpy as from_numpy
from treadle.runtime.creation import full as full
from treadle.runtime.creation import full_like as full_like
from treadle.runtime.creation import ones as ones
from treadle.runtime.creation import ones_like as ones_like
from treadle.runtime.creation import zeros as zeros
from treadle.runtime.creation import zeros_like as zeros_like
from treadle.runtime.device import Device as Device
from treadle.runtime.device import DeviceLike as DeviceLike
from treadle.runtime.device import ScopedDevice as ScopedDevice
from treadle.runtime.device import get_cuda_device as get_cuda_device
from treadle.runtime.device import get_cuda_device_count as get_cuda_device_count
from treadle.runtime.device import get_cuda_devices as get_cuda_devices
from treadle.runtime.device import get_cuda_driver_version as get_cuda_driver_version
from treadle.runtime.device import get_device as get_device
from treadle.runtime.device import get_devices as get_devices
from treadle.runtime.device import get_preferred_device as get_preferred_device
from treadle.runtime.device import is_cpu_available as is_cpu_available
from treadle.runtime.device import is_cuda_available as is_cuda_available
from treadle.runtime.device import is_cuda_driver_initialized as is_cuda_driver_initialized
from treadle.runtime.device import is_device_available as is_device_available
from treadle.runtime.device import is_mempool_supported as is_mempool_supported
from treadle.runtime.device import set_device as set_device
from treadle.runtime.fabric import fabricarray as fabricarray
from treadle.runtime.fabric import fabricarrayarray as fabricarrayarray
from treadle.runtime.fabric import indexedfabricarray as indexedfabricarray
from treadle.runtime.fabric import indexedfabricarrayarray as indexedfabricarrayarray
from treadle.runtime.graphs import Graph as Graph
from treadle.runtime.graphs import ScopedCapture as ScopedCapture
from treadle.runtime.graphs import capture_begin as capture_begin
from treadle.runtime.graphs import capture_end as capture_end
from treadle.runtime.graphs import capture_launch as capture_launch
from treadle.runtime.host_values import dtype_from_numpy as dtype_from_numpy
from treadle.runtime.host_values import dtype_to_numpy as dtype_to_numpy
from treadle.runtime.indexed import indexedarray as indexedarray
from treadle.runtime.launch import launch as launch
from treadle.runtime.loading import force_load as force_load
from treadle.runtime.loading import load_module as load_module
from treadle.runtime.mapping import map as map
from treadle.runtime.peers import ScopedPeerAccess as ScopedPeerAccess
from treadle.runtime.peers import is_peer_access_enabled as is_peer_access_enabled
from treadle.runtime.peers import is_peer_access_supported as is_peer_access_supported
from treadle.runtime.peers import set_peer_access_enabled as set_peer_access_enabled
from treadle.runtime.startup import init as init
from treadle.runtime.streams import Event as Event
from treadle.runtime.streams import ScopedStream as ScopedStream
from treadle.runtime.streams import Stream as Stream
from treadle.runtime.streams import get_event_elapsed_time as get_event_elapsed_time
from treadle.runtime.streams import get_stream as get_stream
from treadle.runtime.streams import record_event as record_event
from treadle.runtime.streams import set_stream as set_stream
from treadle.runtime.streams import synchronize as synchronize
from treadle.runtime.streams import synchronize_device as synchronize_device
from treadle.runtime.streams import synchronize_event as synchronize_event
from treadle.runtime.streams import synchronize_stream as synchronize_stream
from treadle.runtime.streams import wait_event as wait_event
from treadle.runtime.streams import wait_stream as wait_stream
from treadle.runtime.tensors import from_dlpack as from_dlpack
from treadle.runtime.tensors import to_dlpack as to_dlpack
from treadle.runtime.timer import ScopedTimer as ScopedTimer
from treadle.runtime.usage import get_memory_usage as get_memory_usage
from treadle.stdlib.atomics import atomic_add as atomic_add
from treadle.stdlib.atomics import atomic_and as atomic_and
from treadle.stdlib.atomics import atomic_cas as atomic_cas
from treadle.stdlib.atomics import atomic_exch as atomic_exch
from treadle.stdlib.atomics import atomic_max as atomic_max
from treadle.stdlib.atomics import atomic_min as atomic_min
from treadle.stdlib.atomics import atomic_or as atomic_or
from treadle.stdlib.atomics import atomic_sub as atomic_sub
from treadle.stdlib.atomics import atomic_xor as atomic_xor
from treadle.stdlib.constants import HALF_PI as HALF_PI
from treadle.stdlib.constants import INF as INF
from treadle.stdlib.constants import LN2 as LN2
from treadle.stdlib.constants import LN10 as LN10
from treadle.stdlib.constants import LOG2E as LOG2E
from treadle.stdlib.constants import LOG10E as LOG10E
from treadle.stdlib.constants import NAN as NAN
from treadle.stdlib.constants import PHI as PHI
from treadle.stdlib.constants import PI as PI
from treadle.stdlib.constants import TAU as TAU
from treadle.stdlib.constants import E as E
from treadle.stdlib.constants import e as e
from treadle.stdlib.constants import half_pi as half_pi
from treadle.stdlib.constants import inf as inf
from treadle.stdlib.constants import ln2 as ln2
from treadle.stdlib.constants import ln10 as ln10
from treadle.stdlib.constants import log2e as log2e
from treadle.stdlib.constants import log10e as log10e
from treadle.stdlib.constants import nan as nan
from treadle.stdlib.constants import phi as phi
from treadle.stdlib.constants import pi as pi
from treadle.stdlib.constants import tau as tau
from treadle.stdlib.constructors import identity as identity
from treadle.stdlib.constructors import matrix as matrix
from treadle.stdlib.constructors import matrix_from_cols as matrix_from_cols
from treadle.stdlib.constructors import matrix_from_rows as matrix_from_rows
from treadle.stdlib.constructors import quaternion as quaternion
from treadle.stdlib.constructors import transformation as transformation
from treadle.stdlib.constructors import vector as vector
from treadle.stdlib.decompositions import eig3 as eig3
from treadle.stdlib.decompositions import qr3 as qr3
from treadle.stdlib.decompositions import svd2 as svd2
from treadle.stdlib.decompositions import svd3 as svd3
from treadle.stdlib.euler import quat_from_euler as quat_from_euler
from treadle.stdlib.euler import quat_rpy as quat_rpy
from treadle.stdlib.euler import quat_to_euler as quat_to_euler
from treadle.stdlib.euler import quat_to_rpy as quat_to_rpy
from treadle.stdlib.exponential import cosh as cosh
from treadle.stdlib.exponential import exp as exp
from treadle.stdlib.exponential import log as log
from treadle.stdlib.exponential import log2 as log2
from treadle.stdlib.exponential import log10 as log10
from treadle.stdlib.exponential import sinh as sinh
from treadle.stdlib.exponential import tanh as tanh
from treadle.stdlib.gradient import grad as grad
from treadle.stdlib.inverses import determinant as determinant
from treadle.stdlib.inverses import inverse as inverse
from treadle.stdlib.inverses import inverse_approx as inverse_approx
from treadle.stdlib.language import block_dim as block_dim
from treadle.stdlib.language import cast as cast
from treadle.stdlib.language import constant as constant
from treadle.stdlib.language import len as len
from treadle.stdlib.language import static as static
from treadle.stdlib.language import tid as tid
from treadle.stdlib.language import where as where
from treadle.stdlib.linalg import argmax as argmax
from treadle.stdlib.linalg import argmin as argmin
from treadle.stdlib.linalg import cross as cross
from treadle.stdlib.linalg import cw_div as cw_div
from treadle.stdlib.linalg import cw_mul as cw_mul
from treadle.stdlib.linalg import ddot as ddot
from treadle.stdlib.linalg import diag as diag
from treadle.stdlib.linalg import dot as dot
from treadle.stdlib.linalg import get_diag as get_diag
from treadle.stdlib.linalg import outer as outer
from treadle.stdlib.linalg import skew as skew
from treadle.stdlib.linalg import trace as trace
from treadle.stdlib.linalg import transpose as transpose
from treadle.stdlib.noise import curlnoise as curlnoise
from treadle.stdlib.noise import noise as noise
from treadle.stdlib.noise import pnoise as pnoise
from treadle.stdlib.norms import length as length
from treadle.stdlib.norms import length_sq as length_sq
from treadle.stdlib.norms import norm_huber as norm_huber
from treadle.stdlib.norms import norm_l1 as norm_l1
from treadle.stdlib.norms import norm_l2 as norm_l2
from treadle.stdlib.norms import norm_pseudo_huber as norm_pseudo_huber
from treadle.stdlib.norms import normalize as normalize
from treadle.stdlib.norms import smooth_normalize as smooth_normalize
from treadle.stdlib.operators import add as add
from treadle.stdlib.operators import bit_and as bit_and
from treadle.stdlib.operators import bit_or as bit_or
from treadle.stdlib.operators import bit_xor as bit_xor
from treadle.stdlib.operators import div as div
from treadle.stdlib.operators import floordiv as floordiv
from treadle.stdlib.operators import invert as invert
from treadle.stdlib.operators import lshift as lshift
from treadle.stdlib.operators import mod as mod
from treadle.stdlib.operators import mul as mul
from treadle.stdlib.operators import neg as neg
from treadle.stdlib.operators import pos as pos
from treadle.stdlib.operators import rshift as rshift
from treadle.stdlib.operators import sub as sub
from treadle.stdlib.operators import unot as unot
from treadle.stdlib.power import cbrt as cbrt
from treadle.stdlib.power import pow as pow
from treadle.stdlib.printing import expect_eq as expect_eq
from treadle.stdlib.printing import expect_near as expect_near
from treadle.stdlib.printing import expect_neq as expect_neq
from treadle.stdlib.printing import print as print
from treadle.stdlib.printing import printf as printf
from treadle.stdlib.quaternions import quat_between_vectors as quat_between_vectors
from treadle.stdlib.quaternions import quat_from_axis_angle as quat_from_axis_angle
from treadle.stdlib.quaternions import quat_from_matrix as quat_from_matrix
from treadle.stdlib.quaternions import quat_identity as quat_identity
from treadle.stdlib.quaternions import quat_inverse as quat_inverse
from treadle.stdlib.quaternions import quat_rotate as quat_rotate
from treadle.stdlib.quaternions import quat_rotate_inv as quat_rotate_inv
from treadle.stdlib.quaternions import quat_slerp as quat_slerp
from treadle.stdlib.quaternions import quat_to_axis_angle as quat_to_axis_angle
from treadle.stdlib.quaternions import quat_to_matrix as quat_to_matrix
from treadle.stdlib.quaternions import quat_twist as quat_twist
from treadle.stdlib.quaternions import quat_twist_angle as quat_twist_angle
from treadle.stdlib.quaternions import quat_twist_angle_signed as quat_twist_angle_signed
from treadle.stdlib.random import poisson as poisson
from treadle.stdlib.random import rand_init as rand_init
from treadle.stdlib.random import randf as randf
from treadle.stdlib.random import randi as randi
from treadle.stdlib.random import randn as randn
from treadle.stdlib.random import randu as randu
from treadle.stdlib.sampling import sample_cdf as sample_cdf
from treadle.stdlib.sampling import sample_triangle as sample_triangle
from treadle.stdlib.sampling import sample_unit_cube as sample_unit_cube
from treadle.stdlib.sampling import sample_unit_disk as sample_unit_disk
from treadle.stdlib.sampling import sample_unit_hemisphere as sample_unit_hemisphere
from treadle.stdlib.sampling import sample_unit_hemisphere_surface as sample_unit_hemisphere_surface
from treadle.stdlib.sampling import sample_unit_ring as sample_unit_ring
from treadle.stdlib.sampling import sample_unit_sphere as sample_unit_sphere
from treadle.stdlib.sampling import sample_unit_sphere_surface as sample_unit_sphere_surface
from treadle.stdlib.sampling import sample_unit_square as sample_unit_square
from treadle.stdlib.scalar import abs as abs
from treadle.stdlib.scalar import bit_count as bit_count
from treadle.stdlib.scalar import ceil as ceil
from treadle.stdlib.scalar import clamp as clamp
from treadle.stdlib.scalar import copysign as copysign
from treadle.stdlib.scalar import degrees as degrees
from treadle.stdlib.scalar import div_approx as div_approx
from treadle.stdlib.scalar import floor as floor
from treadle.stdlib.scalar import frac as frac
from treadle.stdlib.scalar import isfinite as isfinite
from treadle.stdlib.scalar import isinf as isinf
from treadle.stdlib.scalar import isnan as isnan
from treadle.stdlib.scalar import lerp as lerp
from treadle.stdlib.scalar import max as max
from treadle.stdlib.scalar import min as min
from treadle.stdlib.scalar import nonzero as nonzero
from treadle.stdlib.scalar import radians as radians
from treadle.stdlib.scalar import rint as rint
from treadle.stdlib.scalar import round as round
from treadle.stdlib.scalar import sign as sign
from treadle.stdlib.scalar import smoothstep as smoothstep
from treadle.stdlib.scalar import sqrt as sqrt
from treadle.stdlib.scalar import step as step
from treadle.stdlib.scalar import trunc as trunc
from treadle.stdlib.search import lower_bound as lower_bound
from treadle.stdlib.spatial import spatial_adjoint as spatial_adjoint
from treadle.stdlib.spatial import spatial_bottom as spatial_bottom
from treadle.stdlib.spatial import spatial_cross as spatial_cross
from treadle.stdlib.spatial import spatial_cross_dual as spatial_cross_dual
from treadle.stdlib.spatial import spatial_dot as spatial_dot
from treadle.stdlib.spatial import spatial_top as spatial_top
from treadle.stdlib.spatial import transform_twist as transform_twist
from treadle.stdlib.spatial import transform_wrench as transform_wrench
from treadle.stdlib.spatial import velocity_at_point as velocity_at_point
from treadle.stdlib.special import erf as erf
from treadle.stdlib.special import erfc as erfc
from treadle.stdlib.special import erfcinv as erfcinv
from treadle.stdlib.special import erfinv as erfinv
from treadle.stdlib.transforms import transform_compose as transform_compose
from treadle.stdlib.transforms import transform_decompose as transform_decompose
from treadle.stdlib.transforms import transform_expand as transform_expand
from treadle.stdlib.transforms import transform_from_matrix as transform_from_matrix
from treadle.stdlib.transforms import transform_get_rotation as transform_get_rotation
from treadle.stdlib.transforms import transform_get_translation as transform_get_translation
from treadle.stdlib.transforms import transform_identity as transform_identity
from treadle.stdlib.transforms import transform_inverse as transform_inverse
from treadle.stdlib.transforms import transform_multiply as transform_multiply
from treadle.stdlib.transforms import transform_point as transform_point
from treadle.stdlib.transforms import transform_set_rotation as transform_set_rotation
from treadle.stdlib.transforms import transform_set_translation as transform_set_translation
from treadle.stdlib.transforms import transform_to_matrix as transform_to_matrix
from treadle.stdlib.transforms import transform_vector as transform_vector
from treadle.stdlib.trigonometry import acos as acos
from treadle.stdlib.trigonometry import asin as asin
from treadle.stdlib.trigonometry import atan as atan
from treadle.stdlib.trigonometry import atan2 as atan2
from treadle.stdlib.trigonometry import cos as cos
from treadle.stdlib.trigonometry import sin as sin
from treadle.stdlib.trigonometry import tan as tan
from treadle.tape import Tape as Tape
from treadle.types.aliases import mat22 as mat22
from treadle.types.aliases import mat22d as mat22d
from treadle.types.aliases import mat22f as mat22f
from treadle.types.aliases import mat22h as mat22h
from treadle.types.aliases import mat33 as mat33
from treadle.types.aliases import mat33d as mat33d
from treadle.types.aliases import mat33f as mat33f
from treadle.types.aliases import mat33h as mat33h
from treadle.types.aliases import mat44 as mat44
from treadle.types.aliases import mat44d as mat44d
from treadle.types.aliases import mat44f as mat44f
from treadle.types.aliases import mat44h as mat44h
from treadle.types.aliases import quat as quat
from treadle.types.aliases import quatd as quatd
from treadle.types.aliases import quatf as quatf
from treadle.types.aliases import quath as quath
from treadle.types.aliases import spatial_matrix as spatial_matrix
from treadle.types.aliases import spatial_matrixd as spatial_matrixd
from treadle.types.aliases import spatial_matrixf as spatial_matrixf
from treadle.types.aliases import spatial_matrixh as spatial_matrixh
from treadle.types.aliases import spatial_vector as spatial_vector
from treadle.types.aliases import spatial_vectord as spatial_vectord
from treadle.types.aliases import spatial_vectorf as spatial_vectorf
from treadle.types.aliases import spatial_vectorh as spatial_vectorh
from treadle.types.aliases import transform as transform
from treadle.types.aliases import transformd as transformd
from treadle.types.aliases import transformf as transformf
from treadle.types.aliases import transformh as transformh
from treadle.types.aliases import vec2 as vec2
from treadle.types.aliases import vec2b as vec2b
from treadle.types.aliases import vec2d as vec2d
from treadle.types.aliases import vec2f as vec2f
from treadle.types.aliases import vec2h as vec2h
from treadle.types.aliases import vec2i as vec2i
from treadle.types.aliases import vec2l as vec2l
from treadle.types.aliases import vec2s as vec2s
from treadle.types.aliases import vec2ub as vec2ub
from treadle.types.aliases import vec2ui as vec2ui
from treadle.types.aliases import vec2ul as vec2ul
from treadle.types.aliases import vec2us as vec2us
from treadle.types.aliases import vec3 as vec3
from treadle.types.aliases import vec3b as vec3b
from treadle.types.aliases import vec3d as vec3d
from treadle.types.aliases import vec3f as vec3f
from treadle.types.aliases import vec3h as vec3h
from treadle.types.aliases import vec3i as vec3i
from treadle.types.aliases import vec3l as vec3l
from treadle.types.aliases import vec3s as vec3s
from treadle.types.aliases import vec3ub as vec3ub
from treadle.types.aliases import vec3ui as vec3ui
from treadle.types.aliases import vec3ul as vec3ul
from treadle.types.aliases import vec3us as vec3us
from treadle.types.aliases import vec4 as vec4
from treadle.types.aliases import vec4b as vec4b
from treadle.types.aliases import vec4d as vec4d
from treadle.types.aliases import vec4f as vec4f
from treadle.types.aliases import vec4h as vec4h
from treadle.types.aliases import vec4i as vec4i
from treadle.types.aliases import vec4l as vec4l
from treadle.types.aliases import vec4s as vec4s
from treadle.types.aliases import vec4ub as vec4ub
from treadle.types.aliases import vec4ui as vec4ui
from treadle.types.aliases import vec4ul as vec4ul
from treadle.types.aliases import vec4us as vec4us
from treadle.types.annotations import ref as ref
from treadle.types.arrays import fixedarray as fixedarray
from treadle.types.numbers import bfloat16 as bfloat16
from treadle.types.numbers import bool as bool
from treadle.types.numbers import float16 as float16
from treadle.types.numbers import float32 as float32
from treadle.types.numbers import float64 as float64
from treadle.types.numbers import handle as handle
from treadle.types.numbers import int8 as int8
from treadle.types.numbers import int16 as int16
from treadle.types.numbers import int32 as int32
from treadle.types.numbers import int64 as int64
from treadle.types.numbers import uint8 as uint8
from treadle.types.numbers import uint16 as uint16
from treadle.types.numbers import uint32 as uint32
from treadle.types.numbers import uint64 as uint64
from treadle.types.scalars import Float as Float
from treadle.types.scalars import Int as Int
from treadle.types.scalars import Scalar as Scalar
from treadle.types.structs import struct as struct

if _typing.TYPE_CHECKING:
    from treadle import autograd as autograd
    from treadle import sparse as sparse
    from treadle import utils as utils

    array1d = array  # An array's rank is not part of its Python type.
    array2d = array
    array3d = array
    array4d = array
    indexedarray1d = indexedarray
    indexedarray2d = indexedarray
    indexedarray3d = indexedarray
    indexedarray4d = indexedarray
else:
    from treadle.runtime.creation import array1d, array2d, array3d, array4d  # noqa: F401
    from treadle.runtime.indexed import indexedarray1d, indexedarray2d, indexedarray3d, indexedarray4d  # noqa: F401

__version__ = "0.1.0"

LOG_DEBUG, LOG_INFO, LOG_WARNING, LOG_ERROR = _logging.DEBUG, _logging.INFO, _logging.WARNING, _logging.ERROR

_host_calls.install()

# A star import leaves out the internal packages, and Python's own `min`, `len` and so on, which kernels understand.
__all__ = [
    _name
    for _name, _value in globals().items()
    if not _name.startswith("_") and not _inspect.ismodule(_value) and not hasattr(_builtins, _name)
]

# Few programs need these, so they are not part of every start.
_LAZY_MODULES = ("autograd", "sparse", "utils")


def __getattr__(name: str) -> _typing.Any:
    """A plugin named x provides `from_x`, `to_x` and the like. It is loaded when one is first asked for."""
    if name in _LAZY_MODULES:
        return _importlib.import_module(f"{__name__}.{name}")
    if reason := _unsupported_feature(name):
        raise AttributeError(reason)
    return _discovery.provide(name, globals())


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY_MODULES, *_discovery.function_names()})
