"""Synthetic occlusions. Masks, hats, sunglasses and hands are drawn in place on an aligned RGB crop."""

import cv2
import numpy as np

from facecli.core.records import Array, Pixels

MASK_COLORS = [(235, 235, 235), (150, 195, 225), (25, 25, 30), (30, 40, 75)]  # common colors; others are random
SUBPIXEL_BITS = 3


def draw_mask(rng: np.random.Generator, crop: Pixels, landmarks: Array) -> None:
    """Draw a face mask from the bridge of the nose to below the chin, with straps to the ears."""
    size = len(crop)
    (eyes_x, eyes_y) = landmarks[:2].mean(axis=0)
    (nose_x, nose_y) = landmarks[2]
    center_x = eyes_x - 0.5 * (nose_x - eyes_x)
    half_width = size * rng.uniform(0.33, 0.42)  # yaw hides one cheek
    top_y = eyes_y + (nose_y - eyes_y) * rng.uniform(0.15, 0.7)
    cheek_y = top_y + size * rng.uniform(0.02, 0.12)
    chin_y = landmarks[3:, 1].mean() + size * rng.uniform(0.18, 0.3)
    outline_x = np.array([-1, -0.5, 0, 0.5, 1, 0.97, 0.75, 0.35, -0.35, -0.75, -0.97])
    outline_y = np.array([0, 0, 0, 0, 0, 0.4, 0.78, 1, 1, 0.78, 0.4])
    outline = np.column_stack([center_x + outline_x * half_width, cheek_y + outline_y * (chin_y - cheek_y)])
    outline[1:4, 1] = top_y + (cheek_y - top_y) * np.array([0.65, 0, 0.65])
    outline[2, 0] = (eyes_x + nose_x) / 2
    outline += rng.normal(0, 0.008 * size, outline.shape)
    color = np.array(MASK_COLORS[rng.integers(4)] if rng.random() < 0.7 else rng.integers(0, 256, 3), float)
    texture = _make_shaded_texture(rng, size, color * rng.uniform(0.7, 1.05))
    if rng.random() < 0.5:  # pleats
        texture *= 1 + 0.07 * np.sin(np.arange(size) / size * rng.uniform(40, 90))[:, None, None]
    if rng.random() < 0.25:  # a printed pattern
        cell_count = int(rng.integers(5, 30))
        pattern_mask = (
            cv2.resize(rng.random((cell_count, cell_count), np.float32), (size, size), interpolation=cv2.INTER_CUBIC)
            > 0.7
        )
        texture[pattern_mask] = rng.integers(0, 256, 3)
    elif rng.random() < 0.15:  # a logo
        origin = np.round([rng.uniform(0.2, 0.6) * size, top_y + size * rng.uniform(0.15, 0.4)]).astype(int)
        text = "".join(map(chr, rng.integers(ord("A"), ord("Z") + 1, rng.integers(1, 6))))
        logo = cv2.putText(np.zeros((size, size), np.uint8), text, origin.tolist(), 0, rng.uniform(0.3, 0.7), 255, 1)
        texture[logo > 127] = rng.integers(0, 256, 3)
    texture = _add_folds(rng, texture)
    alpha_mask = np.zeros((size, size), np.uint8)
    cv2.fillPoly(alpha_mask, [_to_fixed_point(outline)], 255, cv2.LINE_AA, SUBPIXEL_BITS)
    for corner, direction in (outline[0], -1), (outline[4], 1):
        _draw_polyline(alpha_mask, [corner, corner + size * np.array([direction * 0.1, -rng.uniform(0.03, 0.1)])], 1)
    _blend_texture(crop, alpha_mask, texture)


def draw_hat(rng: np.random.Generator, crop: Pixels, landmarks: Array) -> None:
    """Draw a hat with a curved brim over the forehead, down to the eyebrows at most."""
    size = len(crop)
    x = np.linspace(-0.1, 1.1, 9) * size
    brim_y = landmarks[:2, 1].mean() - size * rng.uniform(0.08, 0.25)
    y = brim_y + rng.uniform(-0.2, 0.7) * (x - landmarks[2, 0]) ** 2 / size + rng.normal(0, 0.08) * (x - size / 2)
    outline = np.vstack([np.column_stack([x, y]), [[size, -size], [0, -size]]])
    alpha_mask = np.zeros((size, size), np.uint8)
    cv2.fillPoly(alpha_mask, [_to_fixed_point(outline)], 255, cv2.LINE_AA, SUBPIXEL_BITS)
    texture = _make_shaded_texture(rng, size, rng.uniform(10, 200) * rng.uniform(0.6, 1.25, 3))
    _blend_texture(crop, alpha_mask, _add_folds(rng, texture))


def draw_sunglasses(rng: np.random.Generator, crop: Pixels, landmarks: Array) -> None:
    """Draw sunglasses with a random lens shape, tint and frame."""
    size = len(crop)
    eyes = landmarks[:2]
    radii = np.array([np.linalg.norm(eyes[1] - eyes[0]) * rng.uniform(0.38, 0.5), size * rng.uniform(0.075, 0.125)])
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    lens = np.sign(circle) * abs(circle) ** rng.uniform(0.45, 1) * radii  # from square to round
    lens[lens[:, 1] < 0, 1] *= rng.uniform(0.65, 1)
    lenses, frame = np.zeros((2, size, size), np.uint8)
    thickness = int(rng.integers(1, 2 + size // 45))
    y_offset = size * rng.uniform(-0.005, 0.025)
    for eye, direction in zip(eyes, (-1, 1), strict=True):
        outline = lens + eye + (direction * 0.012 * size, y_offset)
        cv2.fillPoly(
            lenses, [_to_fixed_point(outline)], round(255 * min(1, rng.uniform(0.8, 1.2))), shift=SUBPIXEL_BITS
        )
        _draw_polyline(frame, [*outline, outline[0]], thickness)
        hinge = eye + np.array([direction * radii[0], -0.3 * radii[1]])
        _draw_polyline(frame, [hinge, hinge + size * np.array([direction * 0.09, -0.01])], thickness)
    _draw_polyline(frame, eyes + radii * [[0.9, -0.3], [-0.9, -0.3]], thickness)
    tint = rng.uniform(5, 50) * rng.uniform(0.7, 1.3, 3) if rng.random() < 0.85 else rng.uniform(0, 200, 3)
    reflections = cv2.resize(rng.random((14, 14), np.float32) ** 8, (size, size))[..., None] * rng.uniform(0, 120)
    _blend_texture(crop, lenses, _make_shaded_texture(rng, size, tint) + reflections)
    _blend_texture(
        crop, frame, _make_shaded_texture(rng, size, rng.uniform(10, 40 if rng.random() < 0.7 else 220) * np.ones(3))
    )


def draw_hand(rng: np.random.Generator, crop: Pixels, landmarks: Array) -> None:
    """Draw a palm and four fingers in the face's skin color, entering from below or from a side."""
    size = len(crop)
    angle = rng.uniform(-0.3, np.pi + 0.3)
    outward, lateral = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]) * size
    x, y = landmarks[2].round().astype(int).clip(0, size - 1)
    skin_color = np.median(crop[max(0, y - size // 8) : y + 1, max(0, x - size // 5) : x + size // 5], axis=(0, 1))
    knuckles = landmarks[2] + outward * rng.uniform(0.15, 0.45)
    finger_spacing = rng.uniform(1, 2)
    strokes = [([knuckles + 0.12 * outward, knuckles + 0.6 * outward], 0.34)]
    for finger_offset in -0.135, -0.045, 0.045, 0.135:
        tip = knuckles + finger_offset * finger_spacing * lateral - outward * rng.uniform(0.2, 0.36)
        strokes.append(([knuckles + finger_offset * lateral, tip], 0.08))
    for vertices, thickness in strokes:
        alpha_mask = np.zeros((size, size), np.uint8)
        _draw_polyline(alpha_mask, vertices, round(thickness * size))
        _blend_texture(crop, alpha_mask, _make_shaded_texture(rng, size, skin_color * rng.uniform(0.8, 1.15)))


def _make_shaded_texture(rng: np.random.Generator, size: int, color: Array) -> Array:
    """Return a `size`×`size`×3 texture of `color` under random uneven illumination."""
    illumination = cv2.resize(
        rng.normal(1, 0.13, (5, 5)).astype(np.float32), (size, size), interpolation=cv2.INTER_CUBIC
    )
    return illumination[..., None] * color.astype(np.float32)


def _add_folds(rng: np.random.Generator, texture: Array) -> Array:
    """Return `texture`, shape (S, S, 3), with the shading and highlights of wrinkled fabric."""
    noise = rng.standard_normal((rng.integers(6, 28), rng.integers(3, 10)), np.float32)
    folds = cv2.resize(noise, texture.shape[1::-1], interpolation=cv2.INTER_CUBIC)[..., None]
    return texture + folds * (texture * np.float32(rng.uniform(0, 0.1)) + np.float32(rng.uniform(0, 7)))


def _draw_polyline(alpha_mask: Array, vertices: Array | list[Array], thickness: int) -> None:
    cv2.polylines(
        alpha_mask, [_to_fixed_point(np.asarray(vertices))], False, 255, thickness, cv2.LINE_AA, SUBPIXEL_BITS
    )


def _to_fixed_point(vertices: Array) -> Array:
    return (vertices * 2**SUBPIXEL_BITS).round().astype(np.int32)


def _blend_texture(crop: Pixels, alpha_mask: Array, texture: Array) -> None:
    opacity = cv2.GaussianBlur(alpha_mask, (3, 3), 0.6)[..., None] / np.float32(255)
    crop[:] = crop + opacity * (texture.clip(0, 255) - crop)


def occlude_with_patch(rng: np.random.Generator, pixels: Array, box: Array) -> None:
    """Occlude a part of `box` in place, with a solid color or with another region of `pixels`."""
    bounds = np.array(pixels.shape[1::-1])
    extent = np.clip((box[2:] - box[:2]) * rng.uniform(0.2, 0.6, 2), 1, bounds).astype(int)
    x, y = np.clip(rng.uniform(box[:2], box[2:]) - extent / 2, 0, bounds - extent).astype(int)
    source_x, source_y = rng.integers(0, bounds - extent + 1)
    width, height = extent
    patch = pixels[source_y : source_y + height, source_x : source_x + width][::-1].copy()
    pixels[y : y + height, x : x + width] = patch if rng.random() < 0.6 else rng.integers(0, 256, pixels.shape[2:])
