package backend

import (
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"
)

var (
	// commonParams are taken from every driver, so a new name here would break one
	// that already uses it.
	commonParams = []string{"ttl", "grace", "prefix", "token_offset"}
	// newerParams are for every driver that does not list the name as its own. Add a
	// parameter here, and ask URL.shared for it: URL.Int and URL.Duration do not
	// check whose it is.
	newerParams = []string{"require", "password_file", "skip_verify"}
	tlsParams   = []string{"tls", "tls_ca", "tls_cert", "tls_key", "tls_server_name"}
)

func (u *URL) parseParams(query string, tlsScheme bool) error {
	values, err := url.ParseQuery(query)
	if err != nil { // its text could quote a password
		return errors.New("a parameter has a ; or a % that must be percent-encoded")
	}
	shared := u.sharedParams()
	known := slices.Concat(shared, u.driver.Params)

	u.Params = map[string]string{}
	for key, list := range values {
		for _, value := range list {
			if err := u.addParam(strings.ToLower(strings.TrimSpace(key)), value, known); err != nil {
				return err
			}
		}
	}
	if err := errors.Join(u.parseSettings(), u.parseTLS(tlsScheme), u.parseSkipVerify(), u.parseRequire(), u.parsePasswordFile()); err != nil {
		return err
	}
	for _, key := range shared {
		delete(u.Params, key)
	}
	return nil
}

func (u *URL) addParam(key, value string, known []string) (err error) {
	if u.isRedis() && key != "" && !slices.Contains(known, key) {
		if key, value, err = u.translateRedis(key, value); key == "" {
			return err
		}
	}
	switch _, twice := u.Params[key]; {
	case twice:
		return fmt.Errorf("parameter %s is given twice", key)
	case slices.Contains(known, key):
		u.Params[key] = value
		return nil
	case value == "": // may be the tail of a password with an & in it
		return fmt.Errorf("an unknown parameter has no value (known: %s)", strings.Join(known, ", "))
	default:
		return fmt.Errorf("unknown parameter %q (known: %s)", key, strings.Join(known, ", "))
	}
}

// sharedParams lists the parameters that are parsed here, and not by the driver.
func (u *URL) sharedParams() []string {
	shared := slices.Concat(commonParams, newerParams)
	if u.driver.Port != "" {
		shared = append(shared, tlsParams...)
	}
	return slices.DeleteFunc(shared, func(param string) bool {
		return slices.Contains(newerParams, param) && slices.Contains(u.driver.Params, param)
	})
}

// shared returns a parameter, unless it is absent or the driver's own.
func (u *URL) shared(param string) (value string, given bool) {
	value, given = u.Params[param]
	return strings.TrimSpace(value), given && slices.Contains(u.sharedParams(), param)
}

func (u *URL) parseRequire() error {
	text, given := u.shared("require")
	if !given {
		return nil
	}
	if strings.Trim(text, ",| ") == "" { // as from a variable that is not set
		return errors.New("require is empty; give guarantees such as consensus, or none")
	}
	if err := u.Require.UnmarshalText([]byte(text)); err != nil {
		return fmt.Errorf("require: %w", err)
	}
	return nil
}

func (u *URL) parseSettings() error {
	var errs [3]error
	u.Settings.TTL, errs[0] = u.Duration("ttl")
	u.Settings.Grace, errs[1] = u.Duration("grace")
	u.Settings.TokenOffset, errs[2] = u.Int("token_offset")
	if prefix, ok := u.Params["prefix"]; ok {
		u.Settings.Prefix = &prefix
	}
	if err := errors.Join(errs[:]...); err != nil {
		return err
	}
	_, err := u.Settings.Resolve("")
	return err
}

// Duration reads a parameter that is a positive duration. If absent, it is zero.
func (u *URL) Duration(param string) (time.Duration, error) {
	text, ok := u.Params[param]
	if !ok {
		return 0, nil
	}
	d, err := time.ParseDuration(strings.ToLower(strings.TrimSpace(text)))
	if err != nil || d <= 0 {
		return 0, Permanent(fmt.Errorf("%s must be a positive duration with a unit, such as 30s", param))
	}
	return d, nil
}

// Int reads a parameter that is a whole number, zero or more. If absent, it is zero.
func (u *URL) Int(param string) (int64, error) {
	text, ok := u.Params[param]
	if !ok {
		return 0, nil
	}
	n, err := strconv.ParseInt(strings.TrimSpace(text), 10, 64)
	if err != nil || n < 0 {
		return 0, Permanent(fmt.Errorf("%s must be a whole number, zero or more", param))
	}
	return n, nil
}
