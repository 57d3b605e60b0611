// Package onceopt is what a once.Option sets, and what a key may be. Packages once
// and fence share it, so that both mean the same by them.
package onceopt

import (
	"errors"
	"fmt"
	"time"
	"unicode/utf8"

	"github.com/dlock/dlock"
)

const (
	// DefaultKeep is how long a result is kept if no option says.
	DefaultKeep = 24 * time.Hour
	// MaxKeep is for ever, and leaves room to add to it.
	MaxKeep = 100 * 365 * 24 * time.Hour
	// MaxKey is the most bytes of a key, which are those of a lock's name.
	MaxKey = 1024
)

// Options are the settings of one call.
type Options struct {
	// Keep is positive, and at most MaxKeep.
	Keep time.Duration
	// Fingerprint is the SHA-256 of the caller's fingerprint, or nil if that is
	// empty. Two calls match if bytes.Equal says so.
	Fingerprint []byte
	// Lock has the options of the key's lock. No public option sets it.
	Lock []dlock.LockOption
}

// Apply returns the defaults as changed by opts.
func Apply[Option ~func(*Options) error](opts []Option) (Options, error) {
	o := Options{Keep: DefaultKeep}
	for _, opt := range opts {
		if opt == nil {
			return Options{}, errors.New("once: an Option is nil")
		}
		if err := opt(&o); err != nil {
			return Options{}, err
		}
	}
	return o, nil
}

// CheckKey returns [dlock.ErrInvalidName] unless key is UTF-8 of 1 to MaxKey bytes.
func CheckKey(key string) error {
	switch {
	case key == "":
		return fmt.Errorf("%w: the key is empty", dlock.ErrInvalidName)
	case len(key) > MaxKey:
		return fmt.Errorf("%w: the key has %d bytes, and the most is %d", dlock.ErrInvalidName, len(key), MaxKey)
	case !utf8.ValidString(key):
		return fmt.Errorf("%w: the key is not UTF-8", dlock.ErrInvalidName)
	}
	return nil
}
