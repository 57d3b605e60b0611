package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
)

// A charge carries its key to the bank. If the bank's answer is lost, only the bank
// can tell the retry from a new charge.
type charge struct {
	User, Key string
	Cents     int
}

// A bank makes a "charge" or sends its "receipt". It takes one call at a time for a user.
type bank func(ctx context.Context, action string, c charge) error

func httpBank(base string) bank {
	return func(ctx context.Context, action string, c charge) error {
		target, err1 := url.JoinPath(base, action)
		body, err2 := json.Marshal(c)
		req, err3 := http.NewRequestWithContext(ctx, http.MethodPost, target, bytes.NewReader(body))
		if err := errors.Join(err1, err2, err3); err != nil {
			return err
		}
		resp, err := http.DefaultClient.Do(req)
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		if resp.StatusCode != http.StatusOK {
			return fmt.Errorf("the bank answered %s", resp.Status)
		}
		return nil
	}
}
