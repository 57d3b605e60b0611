package backend

import (
	"context"
	"errors"
	"fmt"
	"strings"
)

// Login returns the user and the password as of now. A driver that calls it at
// each login follows a rotation of the password.
func (u *URL) Login(ctx context.Context) (user, password string, err error) {
	if u.Credentials == nil {
		return u.Username, u.Password, nil
	}
	if user, password, err = u.Credentials(ctx); err != nil {
		// As text, or the secret store's bad certificate would pass for the server's.
		return "", "", errors.New("getting the credentials: " + err.Error())
	}
	return user, password, nil
}

// parsePasswordFile makes each login use the password that is in the file then.
func (u *URL) parsePasswordFile() error {
	file, given := u.shared("password_file")
	switch {
	case !given:
		return nil
	case u.driver.Port == "":
		return fmt.Errorf("%s:// takes no password_file", u.Scheme)
	case u.Password != "":
		return errors.New("give a password or password_file, not both")
	}
	current, err := reloading(func(read readFile) (*string, error) {
		data, err := read(file)
		// Editors add a byte order mark and a line ending. Spaces can be part of a password.
		password := strings.TrimRight(strings.TrimPrefix(string(data), "\uFEFF"), "\r\n")
		switch {
		case err != nil:
		case password == "":
			err = errors.New("the file is empty")
		case strings.ContainsAny(password, "\r\n\x00"):
			err = errors.New("the file must have one line of UTF-8 text, the password")
		}
		return &password, err
	})
	if err != nil {
		return fmt.Errorf("password_file: %w", withoutPath(err))
	}
	user := u.Username
	u.Password = *current()
	u.Credentials = func(context.Context) (string, string, error) { return user, *current(), nil }
	return nil
}
